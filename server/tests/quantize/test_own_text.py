"""The text that a model writes for itself, its mix with a file, and the report on held-out text."""

import json
import re
from itertools import cycle

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from checkpoint_files import edit_tensors, read_tensors
from dense_twins import make_dense_twin, write_text
from dequantized import load_into_transformers
from logged import logged_from
from random_models import save_random_model
from text_generation_server import cli
from text_generation_server.backends import host_memory
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize import layerwise_generation, own_text
from text_generation_server.quantize.calibration_text import CalibrationText
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.generation import generate, rounded_to_fit
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.layerwise_generation import draw, generate_layerwise
from text_generation_server.quantize.options import Calibration, FormatName, Options
from text_generation_server.quantize.source import SourceModel
from text_generation_server.quantize.text import Tokenizer, calibration_windows
from text_generation_server.utils import logs

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A larger final norm makes its predictions sharp enough for rounding to change them."""
    directory = make_dense_twin("llama-awq", tmp_path_factory.mktemp("own") / "dense")
    edit_tensors(
        directory, {"model.norm.weight": 20 * read_tensors(directory)["model.norm.weight"]}
    )
    return directory


@pytest.fixture
def file(tmp_path):
    return write_text(tmp_path / "text.txt")


@pytest.fixture
def log():
    with logged_from("INFO") as lines:
        yield lines


def tokenizer(source):
    return Tokenizer(source, SourceModel.open(str(source), None).decoder.embedding.count)


def text_of(source, calibration):
    model = LayerwiseModel(Checkpoint.open(str(source)), 32, "cpu")
    return CalibrationText(model, tokenizer(source), calibration)


@pytest.mark.parametrize("case", ["gemma2", "qwen3-next", "lfm2", "gemma4", "deepseek-v3"])
def test_generated_text_follows_the_models_distribution(tmp_path, case):
    """Each slot serves several sequences, so one that kept an old state would show.

    Under the right distribution, a drawn token's surprise averages to the entropy.
    """
    theirs = save_random_model(tmp_path, case)
    prompts = ([1, token] for token in cycle(range(5, 50)))
    sequences = generate(Checkpoint.open(str(tmp_path)), prompts, 1600, 8, (), seed=0)
    token_ids = torch.tensor([each for each in sequences if len(each) == 8])
    assert len(token_ids) > 160

    def excess(context):
        log_shares = theirs(context).logits[:, 1:-1].detach().log_softmax(-1)
        drawn = log_shares.gather(2, token_ids[:, 2:, None])[..., 0]
        gaps = (log_shares.exp() * log_shares).sum(-1) - drawn
        return float(gaps.mean() / gaps.std() * gaps.numel() ** 0.5)

    assert abs(excess(token_ids)) < 3.5 < excess(token_ids.roll(1, dims=0))


def test_a_sequence_ends_at_a_stop_token(tmp_path):
    save_random_model(tmp_path, "llama")
    stops, prompts = set(range(0, 1000, 4)), ([1, 5] for _ in cycle([0]))
    sequences = generate(Checkpoint.open(str(tmp_path)), prompts, 200, 40, stops, seed=0)
    assert any(each[-1] in stops for each in sequences)
    assert not any(stops.intersection(each[2:-1]) for each in sequences)


def test_the_prompts_include_chats_through_the_template_with_tools(source, tmp_path):
    for path in source.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    template = "{% if tools %}[{{ tools[0].function.name }}]{% endif %}<{{ messages[0].content }}>"
    (tmp_path / "chat_template.jinja").write_text(template)
    prompts = own_text._prompts(Tokenizer(tmp_path, 10**6))
    assert "<Why is the sky red at sunset?>" in prompts
    assert "[read_file]<What does src/main.py do?>" in prompts


def test_random_tokens_replace_a_share_of_the_written_text_and_nothing_else(source, monkeypatch):
    added = json.loads((source / "tokenizer.json").read_text())["added_tokens"]
    special, words = {each["id"] for each in added}, tokenizer(source)
    prompt, (word, *_) = words.prefix + words.encode("Once upon"), words.encode("the")
    written = [word, max(special)] * ((64 - len(prompt)) // 2)
    monkeypatch.setattr(own_text, "_prompts", lambda _: ["Once upon"])
    monkeypatch.setattr(own_text, "generate", lambda *_: [prompt + written for _ in range(200)])
    model = LayerwiseModel(Checkpoint.open(str(source)), 64, "cpu")
    monkeypatch.setattr(own_text, "pack_windows", lambda _, ids, *sizes: torch.tensor([*ids]))

    passages = own_text.own_windows(model, words, 200, seed=0).view(200, -1)
    expected = torch.tensor(prompt[len(words.prefix) :] + written + words.encode("\n\n"))
    is_written_word = torch.zeros_like(expected, dtype=torch.bool)
    is_written_word[len(prompt) - len(words.prefix) :][: len(written) : 2] = True
    changed = passages != expected
    assert not changed[:, ~is_written_word].any()
    assert float(changed[:, is_written_word].float().mean()) == pytest.approx(0.08, abs=0.015)
    drawn = set(passages[changed].tolist())
    assert len(drawn) > 100 and not drawn & special


@pytest.mark.parametrize(
    ("own", "total", "from_file"),
    [(None, 8, [0, 2, 4, 6]), (8, 12, [0, 3, 6, 9]), (1, 5, [0, 2, 3, 4]), (0, 4, range(4))],
)
def test_a_file_is_spread_among_the_models_own_text(source, file, own, total, from_file):
    text = text_of(source, Calibration(file, samples=4, own_samples=own))
    windows, drawn = text.windows(), calibration_windows(tokenizer(source), file, 12, 32, 0)
    assert windows.shape == (total, 32)
    assert [at for at, each in enumerate(windows.tolist()) if each in drawn.tolist()] == [
        *from_file
    ]
    assert text.held_out.equal(drawn[4:8])


@pytest.mark.parametrize(("own", "windows"), [(None, (16, 64)), (40, (24, 40)), (0, (64, 0))])
def test_by_default_a_file_makes_up_for_what_the_model_does_not_write(file, own, windows):
    calibration = Calibration(file, own_samples=own)
    assert (calibration.file_windows, calibration.own_windows) == windows


def test_the_model_writes_at_the_most_exact_width_that_fits(source, monkeypatch):
    def bits_per_weight(free):
        monkeypatch.setattr(host_memory, "free_bytes", lambda: free)
        rounded = rounded_to_fit(Checkpoint.open(str(source)))
        return rounded and rounded.quantized_bytes("model.layers.0.mlp.up_proj", 64, 1) // 8

    dense = sum(tensor.nbytes for tensor in read_tensors(source).values())
    widths = [bits_per_weight(dense * tenths // 10) for tenths in range(20, 0, -1)]
    assert list(dict.fromkeys(widths)) == [8, 4, None]


def test_a_model_that_does_not_fit_in_memory_still_writes_and_says_why_it_is_slow(
    source, monkeypatch, log
):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 1000)
    monkeypatch.delattr(own_text, "generate")
    assert text_of(source, Calibration(samples=3)).windows().shape == (3, 32)
    assert any("read again for every token" in line for line in log)


@pytest.mark.parametrize(
    "case", ["gemma2", "neox-parallel", "qwen3-next", "lfm2", "gemma4", "deepseek-v3", "gpt-oss"]
)
def test_layerwise_generation_draws_from_transformers_logits(tmp_path, case):
    theirs = save_random_model(tmp_path, case)
    model, prompts = LayerwiseModel(Checkpoint.open(str(tmp_path)), 16, "cpu"), [[1, 5], [1, 6, 7]]
    token_ids = torch.tensor(generate_layerwise(model, map(list, prompts), 2, 16, seed=3))
    logits, generator = theirs(token_ids).logits.detach(), torch.Generator().manual_seed(3)
    drawn = torch.stack([draw(logits[:, at], generator) for at in range(1, 15)], dim=1)
    assert token_ids.tolist() == [[1, 5, *drawn[0].tolist()], [1, 6, 7, *drawn[1, 1:].tolist()]]


def test_layerwise_generation_caches_one_batch_at_a_time(source, monkeypatch):
    monkeypatch.setattr(layerwise_generation, "_BATCH_SIZE", 2)
    model, sizes = LayerwiseModel(Checkpoint.open(str(source)), 8, "cpu"), []
    allocate = type(model.caches).allocate
    monkeypatch.setattr(
        type(model.caches), "allocate", lambda self, n: sizes.append(n) or allocate(self, n)
    )
    sequences = generate_layerwise(model, ([1, token] for token in range(5, 50)), 5, 8, seed=0)
    assert [(each[1], len(each)) for each in sequences] == [(token, 8) for token in range(5, 10)]
    assert sizes == [2, 2, 1]


def test_own_samples_without_a_file_are_refused(monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    result = CliRunner().invoke(cli.app, ["quantize", "model", "out", "--own-samples", "4"])
    assert "add --calibration, or use --samples" in str(result.exception)


def test_rtn_accepts_the_released_default_of_samples(source, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    arguments = ["quantize", str(source), str(tmp_path / "out"), "--rtn", "--samples", "32"]
    assert CliRunner().invoke(cli.app, arguments).exit_code == 0
    assert (tmp_path / "out" / "config.json").exists()


def test_a_run_ends_with_transformers_divergence_on_held_out_text(source, file, tmp_path, log):
    calibration = Calibration(file, samples=2, length=32, own_samples=0)
    convert(
        str(source), None, tmp_path / "out", Options(FormatName.GPTQ, 3, calibration=calibration)
    )
    built_in, from_file = (line for line in log if "held-out" in line)
    assert "128 held-out tokens of built-in" in built_in

    token_ids = calibration_windows(tokenizer(source), file, 6, 32, 0)[2:]
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    quantized = load_into_transformers(Checkpoint.open(str(tmp_path / "out")), exactly=True)
    exact, rounded = (
        each(token_ids).logits.detach().log_softmax(-1) for each in (original, quantized)
    )
    divergence, changed = map(float, re.findall(r"\d+\.\d+", from_file))
    expected = float((exact.exp() * (exact - rounded)).sum(-1).mean())
    assert divergence == pytest.approx(expected, rel=0.01)
    differs = exact.argmax(-1) != rounded.argmax(-1)
    assert changed == pytest.approx(100 * float(differs.float().mean()), abs=0.06)


def test_rounding_to_nearest_warns(source, tmp_path, log):
    convert(str(source), None, tmp_path / "out", Options(FormatName.GPTQ, 4))
    assert any("one top token in four" in line for line in log)
