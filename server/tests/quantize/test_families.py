"""The newer families in every format: quantized, served, and read by transformers."""

import shutil
from dataclasses import replace

import pytest
import torch

from checkpoint_files import fixture_path, read_json, read_tensors
from dense_twins import write_text
from dequantized import load_into_transformers
from passes import all_logits, load
from random_models import save_random_model
from shard_threads import run_shards
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.evaluate import evaluate
from text_generation_server.quantize.options import Calibration, FormatName, Options

pytestmark = pytest.mark.usefixtures("one_thread")

FORMATS = [Options(FormatName.EXL2, 5), Options(FormatName.GPTQ, 4, 32), Options(FormatName.AWQ, 4)]


def save_source(directory, case):
    fixture = fixture_path("llama-awq")
    vocab_size = read_json(fixture / "config.json")["vocab_size"]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2}
    sizes |= {"n_inner": 96} if case == "gpt2" else {}
    save_random_model(directory, case, torch.float16, vocab_size=vocab_size, **sizes)
    for path in fixture.glob("tokenizer*"):
        shutil.copyfile(path, directory / path.name)
    return directory


def write(source, name, options):
    convert(str(source), None, source.parent / name, options)
    return source.parent / name


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: options.format)
@pytest.mark.parametrize(
    "case", ["qwen3", "gemma", "gemma3", "phi3", "mixtral", "qwen3-moe", "gpt2", "smollm3"]
)
def test_calibration_beats_rounding_and_the_result_is_served_exactly(tmp_path, case, options):
    source = save_source(tmp_path / "dense", case)
    calibration = Calibration(write_text(tmp_path / "text"), samples=8, length=96)
    written = write(source, "calibrated", replace(options, calibration=calibration))
    original, unseen = Checkpoint.open(str(source)), write_text(tmp_path / "unseen", seed=1)
    calibrated, rounded = (
        evaluate(Checkpoint.open(str(each)), original, unseen, 4, 96).comparison.divergence
        for each in (written, write(source, "rounded", options))
    )
    assert calibrated < 0.8 * rounded

    token_ids = torch.arange(3, 40)
    model = load_into_transformers(Checkpoint.open(str(written)), exactly=True)
    expected = model(token_ids[None]).logits[0].detach()

    def work(group):
        return all_logits(load(written, CpuBackend("float32", 1, group=group)), token_ids.tolist())

    for shards in (1, 2):
        torch.testing.assert_close(run_shards(shards, work)[0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: options.format)
def test_phi3_has_the_module_names_that_each_formats_readers_expect(tmp_path, options):
    names = read_tensors(write(save_source(tmp_path / "dense", "phi3"), "out", options))
    apart = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
    expected = apart if options.format is FormatName.EXL2 else {"qkv_proj", "gate_up_proj"}
    modules = {name.split(".")[-2] for name in names if "_proj" in name}
    assert modules == expected | {"o_proj", "down_proj"}


@pytest.mark.parametrize("scaling", [True, False])
def test_only_scaling_changes_the_activations_that_adapters_read(tmp_path, scaling):
    source = save_source(tmp_path / "dense", "qwen3")
    calibration = Calibration(write_text(tmp_path / "text"), 2, 64, scaling=scaling)
    written = write(source, "out", replace(FORMATS[1], calibration=calibration))
    assert Checkpoint.open(str(written)).has_rescaled_activations == scaling
    stored = read_tensors(written)
    norms = {name: tensor for name, tensor in read_tensors(source).items() if "layernorm" in name}
    assert [stored[name].equal(norms[name]) for name in norms] == [not scaling] * 6
