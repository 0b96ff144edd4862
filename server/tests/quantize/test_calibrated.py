"""Calibrated conversions of tiny models, judged by the logits that they are served with."""

import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from checkpoint_files import edit_tensors, fixture_path, read_json, read_tensors
from dense_twins import decoder_bits_per_weight, layout, make_dense_twin, write_text
from passes import all_logits, load
from text_generation_server import cli
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize import backward, calibration_text
from text_generation_server.quantize.calibrated import Quantizer
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.formats import exl2_sensitivity
from text_generation_server.quantize.options import Calibration, FormatName, Options
from text_generation_server.utils import logs
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import WIDTHS

EXL2, GPTQ, AWQ = FormatName.EXL2, FormatName.GPTQ, FormatName.AWQ

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def calibration(tmp_path):
    return Calibration(write_text(tmp_path / "text.txt"), samples=8, length=96, own_samples=0)


@pytest.fixture
def source(tmp_path):
    return make_dense_twin("gemma2-gptq", tmp_path / "dense")


def write(source, options, name="out"):
    convert(str(source), None, source.parent / name, options)
    return source.parent / name


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def divergence(source, written, dtype="float32"):
    """From transformers' run of the original, on text that calibration has not seen."""
    text = write_text(source.parent / "unseen.txt", seed=1).read_text()
    token_ids = AutoTokenizer.from_pretrained(source).encode(text)[:96]
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    exact = model(torch.tensor([token_ids])).logits[0].detach().log_softmax(1)
    served = all_logits(load(written, CpuBackend(dtype, 1)), token_ids).log_softmax(1)
    return float((exact.exp() * (exact - served)).sum(1).mean())


@pytest.mark.parametrize(
    ("name", "options", "their_surplus"),
    [
        ("qwen2-exl2", Options(EXL2, 4.25), None),
        ("gemma2-exl2", Options(EXL2, 3.1), None),
        ("qwen2-gptq", Options(GPTQ, 4, 32), None),
        ("gpt-neox-gptq", Options(GPTQ, 4), "inv_freq|masked_bias"),
        ("llama-awq", Options(AWQ, 4), None),
        ("gemma2-awq", Options(AWQ, 4, 64), "lm_head"),
        ("gpt-neox-awq", Options(AWQ, 4, 64), None),
    ],
)
def test_output_has_the_fixtures_layout_and_beats_rounding(
    name, options, their_surplus, calibration, tmp_path
):
    source = make_dense_twin(name, tmp_path / "dense")
    written = write(source, replace(options, calibration=calibration))
    theirs = layout(fixture_path(name))
    kept = [key for key in theirs if not (their_surplus and re.search(their_surplus, key))]
    assert layout(written) == {key: theirs[key] for key in kept}
    assert divergence(source, written) < 0.6 * divergence(source, write(source, options, "rtn"))


@pytest.mark.parametrize(
    "options",
    [Options(GPTQ, 2, 96), Options(GPTQ, 3, -1), Options(GPTQ, 8, 32, False), Options(EXL2, 4)],
)
def test_other_widths_and_groups_beat_rounding_on_a_biased_model(options, calibration, tmp_path):
    changes = {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1}
    source = make_dense_twin("llama-awq", tmp_path / "dense", **changes)
    written = write(source, replace(options, calibration=calibration))
    assert divergence(source, written) < 0.8 * divergence(source, write(source, options, "rtn"))


def test_gemma2_stores_its_embedding_once_and_serves_in_16_bits(source, calibration):
    written = write(source, Options(AWQ, 4, calibration=calibration))
    stored, name = read_tensors(written), "model.embed_tokens.weight"
    assert "lm_head.weight" not in stored
    assert stored[name].equal(read_tensors(source)[name])
    rounded = divergence(source, write(source, Options(AWQ, 4), "rtn"))
    for dtype in ("float16", "bfloat16"):
        assert divergence(source, written, dtype) < rounded


def test_a_measurement_is_reused_and_each_size_is_met(source, calibration, monkeypatch):
    first = write(source, Options(EXL2, 4.25, calibration=calibration))
    monkeypatch.delattr(exl2_sensitivity, "measure")
    reusing = replace(calibration, measurement=first / "measurement.json")
    assert contents(write(source, Options(EXL2, 4.25, calibration=reusing), "b")) == contents(first)
    for bits in (2.4, 6.9):
        written = write(source, Options(EXL2, bits, calibration=reusing), str(bits))
        assert decoder_bits_per_weight(written, source) == pytest.approx(bits, abs=0.02)
        checkpoint = Checkpoint.open(str(written))
        for name, weight in read_tensors(source).items():
            if name.endswith("_proj.weight"):
                groups = checkpoint.matrix(name.removesuffix(".weight"), *weight.T.shape).groups
                widths = [group.bits for group in groups]
                assert widths == sorted(widths, reverse=True) and set(widths) <= set(WIDTHS)
                assert {group.rows for group in groups} in ({32}, {64}, {128})

    edit_tensors(source, {"model.norm.weight": torch.ones(128).half()})
    with pytest.raises(UserError, match="measurement of another model"):
        write(source, Options(EXL2, 4, calibration=reusing), "other")


def test_exl2_saves_on_a_block_that_hardly_reaches_the_logits(source, calibration):
    gain = torch.full((128,), -0.99).half()  # Gemma2 adds 1.
    edit_tensors(source, {"model.layers.0.post_feedforward_layernorm.weight": gain})
    stored = read_tensors(write(source, Options(EXL2, 4, calibration=calibration)))
    quiet, loud = (stored[f"model.layers.{n}.mlp.up_proj.q_groups"][::2] for n in range(2))
    assert quiet.max() == 2 and loud.min() >= 4


@pytest.mark.parametrize("format_name", [AWQ, EXL2])
def test_an_interrupted_run_resumes_to_the_same_bytes(format_name, source, monkeypatch):
    options = Options(format_name, 4, calibration=Calibration(samples=4, length=24))
    expected = contents(write(source, options, "whole"))
    quantize, calls = Quantizer.block, []

    def interrupt_the_second(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return quantize(*arguments)

    monkeypatch.setattr(Quantizer, "block", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        write(source, options)
    assert not (source.parent / "out").exists()
    monkeypatch.delattr(calibration_text, "own_windows")
    monkeypatch.delattr(backward, "measure")
    monkeypatch.delattr(exl2_sensitivity, "measure")
    assert contents(write(source, options)) == expected
    assert len(calls) == 3
    assert not list(source.parent.glob(".*"))


def test_the_work_of_a_run_with_other_options_is_not_resumed(source, calibration, monkeypatch):
    options, other = (Options(GPTQ, 4, calibration=replace(calibration, seed=n)) for n in (0, 1))
    with monkeypatch.context() as patches:
        full_disk = Mock(side_effect=OSError("No space left on device"))
        patches.setattr("text_generation_server.quantize.convert.write_json", full_disk)
        with pytest.raises(UserError, match="check the free space"):
            write(source, other)
    assert list(source.parent.glob(".out.partial/block-*"))
    assert contents(write(source, options)) == contents(write(source, options, "fresh"))


def test_the_command_takes_tgis_flags(source, calibration, monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    flags = "--groupsize 32 --percdamp 0.05 --act-order --samples 1 --length 2 --calibration"
    written = source.parent / "out"
    arguments = ["quantize", str(source), str(written), *flags.split(), str(calibration.file)]
    assert CliRunner().invoke(cli.app, arguments).exit_code == 0
    settings = read_json(written / "config.json")["quantization_config"]
    wanted = {"quant_method": "gptq", "group_size": 32, "damp_percent": 0.05, "desc_act": True}
    assert settings.items() >= wanted.items()


@pytest.mark.parametrize(
    ("bits", "text", "changes", "message"),
    [
        (4, " \n", {}, "is empty"),
        (4, "Too short.", {}, r"has \d+ tokens, but 8 windows need"),
        (4, None, {"length": 4096}, "has 2048 positions"),
        (4, None, {"measurement": fixture_path("qwen2-exl2") / "config.json"}, "not a measurement"),
        (2, None, {}, r"at least 2\.\d\d bits"),
    ],
)
def test_bad_input_is_refused_before_any_work(
    bits, text, changes, message, source, calibration, monkeypatch
):
    monkeypatch.delattr("text_generation_server.quantize.convert.staged")
    if text is not None:
        calibration.file.write_text(text)
    with pytest.raises(UserError, match=message):
        write(source, Options(EXL2, bits, calibration=replace(calibration, **changes)))
