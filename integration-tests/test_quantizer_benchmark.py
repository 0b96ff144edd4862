"""The quantizer's benchmark, on a tiny model and without llama.cpp or the texts' packages."""

import sys

import pytest
import torch
from benchmarks.chart import save
from benchmarks.commands import BenchmarkError
from benchmarks.quantizer import checkpoints, report, scores
from benchmarks.quantizer.checkpoints import Checkpoints, Cost, run_measured
from benchmarks.quantizer.digests import quantizer_digest
from benchmarks.quantizer.rows import LLAMA_CPP_ROWS, Row, Size
from benchmarks.quantizer.scores import Result, Scorer
from benchmarks.quantizer.texts import Kind, spread
from transformers import LlamaConfig, LlamaForCausalLM

from text_generation_server.quantize.evaluate import Comparison, predict


@pytest.fixture
def calibration(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "calibration.txt"
    path.write_text("One text.")
    return path


def test_windows_start_at_passages_all_over_the_text_and_never_overlap():
    passages = [letter * 3 for letter in "abcdefgh"]

    def windows(count):
        found = spread(Kind.CODE, passages, lambda text: list(text.encode()), count, length=4)
        return [bytes(window) for window in found]

    assert windows(2) == [b"aaab", b"eeef"]
    assert windows(4) == [b"aaab", b"cccd", b"eeef", b"gggh"]
    with pytest.raises(BenchmarkError, match="too short for 5 windows of 4 tokens"):
        windows(5)


def test_the_digest_follows_code_and_data_but_not_comments(tmp_path):
    def digest_with(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return quantizer_digest(tmp_path)

    first = digest_with("quantize/formats/gptq.py", "damping = 0.01")
    assert digest_with("quantize/formats/gptq.py", '"""Why."""\ndamping=0.01  # Why.') == first
    assert digest_with("quantize/__pycache__/gptq.pyc", "compiled") == first
    changed = [
        digest_with("quantize/formats/gptq.py", "damping = 0.1"),
        digest_with("quantize/prompts.txt", "Hello"),
        digest_with("cli/quantize.py", "bits = 4"),
    ]
    assert len({first, *changed}) == 4


def test_a_copy_is_named_after_what_it_was_made_from(calibration, monkeypatch):
    before = Checkpoints(Size.SMALL, calibration)

    def renamed():
        after = Checkpoints(Size.SMALL, calibration)
        return {row for row in Row if after.name(row) != before.name(row)}

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "quantizer_digest", lambda: "another")
        assert renamed() == {*Row} - {*LLAMA_CPP_ROWS}
    calibration.write_text("Another text.")
    assert renamed() == {*LLAMA_CPP_ROWS, Row.EXL2_FILE, Row.GPTQ_FILE, Row.AWQ_FILE}


def test_scores_match_transformers_and_the_original_runs_once(calibration, tmp_path, monkeypatch):
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    windows, logits = torch.randint(64, (len(Kind), 2, 8)), {}
    rows = [Row.GPTQ, Row.AWQ]
    for name in ("original", *rows):
        model = LlamaForCausalLM(config).bfloat16()
        model.save_pretrained(tmp_path / name)
        (tmp_path / name / "cost.json").write_text("[2.5, 1000]")
        logits[name] = model.float()(windows.flatten(0, 1)).logits.detach().log_softmax(-1)
    runs = []
    monkeypatch.setattr(Checkpoints, "original", lambda _: tmp_path / "original")
    monkeypatch.setattr(Checkpoints, "quantized", lambda _, row: tmp_path / row)
    monkeypatch.setattr(scores, "predict", lambda *given: runs.append(given) or predict(*given))

    for row in (*rows, *rows):
        Scorer(Checkpoints(Size.SMALL, calibration), windows).measure(row)
    assert len(runs) == 1 + len(rows)
    results = Scorer(Checkpoints(Size.SMALL, calibration), windows).results()
    assert list(results) == rows
    for row, result in results.items():
        terms = logits["original"].exp() * (logits["original"] - logits[row])
        expected = terms.sum(-1).view(len(Kind), -1).mean(1).tolist()
        found = [result.comparisons[kind].divergence for kind in Kind]
        assert found == pytest.approx(expected, rel=2e-3)
        assert (result.bits_per_weight, result.cost) == (16, Cost(2.5, 1000))
    assert not Scorer(Checkpoints(Size.SMALL, calibration), windows.flip(0)).results()


def test_a_commands_peak_memory_is_its_own():
    script = "import time; data = b'x' * 50_000_000; del data; time.sleep(0.3)"
    seconds, peak = run_measured(sys.executable, "-S", "-c", script)
    assert seconds > 0.3
    assert 50e6 < peak < 100e6
    with pytest.raises(BenchmarkError, match="exited with 1:\nNo room"):
        run_measured(sys.executable, "-S", "-c", "raise SystemExit('No room')")


def result_of(divergences, cost=None, types=None):
    comparisons = (Comparison(20, each, each / 10, 0.9) for each in divergences)
    return Result(4.5, dict(zip(Kind, comparisons, strict=True)), cost, types or {})


def test_the_tables_give_shares_of_the_baseline_and_of_the_default_text():
    results = {
        Row.IQ4_NL: result_of([0.1, 0.2, 0.1, 0.4], types={"IQ4_NL": 1}),
        Row.IQ4_XS: result_of([0.1] * 4, types={"IQ4_NL": 0.75, "IQ4_XS": 0.25}),
        Row.GPTQ: result_of([0.05] * 4, Cost(61.2, 1_500_000_000)),
        Row.GPTQ_FILE: result_of([0.04, 0.06, 0.05, 0.1], Cost(1, 1)),
    }
    lines = report.markdown(Size.SMALL, results).splitlines()
    divergences = "0.0500 (0.50) | 0.0500 (0.25) | 0.0500 (0.50) | 0.0500 (0.12)"
    assert f"| GPTQ | 4.50 | {divergences} | 61 | 1.5 |" in lines
    assert "| GPTQ | 0.80 | 1.20 | 1.00 | 2.00 |" in lines
    assert [line for line in lines if "weights are" in line] == [
        "IQ4_XS's weights are 75% IQ4_NL, 25% IQ4_XS."
    ]


def test_the_chart_has_a_panel_for_each_kind_and_a_line_for_each_series(tmp_path):
    chart = report.chart({Size.SMALL: dict.fromkeys(Row, result_of([0.1, 0.2, 0.3, 0.4]))})
    for axes, divergence in zip(chart.axes, [0.1, 0.2, 0.3, 0.4], strict=True):
        assert sorted(len(line.get_ydata()) for line in axes.lines) == [1] * 10 + [4]
        assert {y for line in axes.lines for y in line.get_ydata()} == {divergence}
    save(chart, tmp_path / "chart.svg")
    assert "GPTQ, --rtn" in (tmp_path / "chart.svg").read_text()
