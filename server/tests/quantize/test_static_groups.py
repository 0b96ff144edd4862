"""Symmetric GPTQ with static groups, and compressed-tensors: the formats meant for vLLM."""

from dataclasses import replace

import pytest
import torch

from checkpoint_files import fixture_path, read_json, read_tensors
from dense_twins import layout, make_dense_twin, write_text
from dequantized import load_into_transformers
from passes import all_logits, load
from random_models import save_random_model
from shard_threads import run_shards
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.quantize.convert import convert
from text_generation_server.quantize.evaluate import evaluate
from text_generation_server.quantize.options import Calibration, FormatName, Options

GPTQ, COMPRESSED = FormatName.GPTQ, FormatName.COMPRESSED_TENSORS

pytestmark = pytest.mark.usefixtures("one_thread")


def write(source, options, name="out"):
    convert(str(source), None, source.parent / name, options)
    return source.parent / name


def settings_of(directory):
    return read_json(directory / "config.json")["quantization_config"]


@pytest.mark.parametrize(
    "options", [Options(GPTQ, 4, 32, sym=True, static_groups=True), Options(COMPRESSED, 4, 32)]
)
def test_calibration_keeps_the_groups_in_place_and_beats_rounding(options, tmp_path):
    source = make_dense_twin(
        "gemma2-gptq", tmp_path / "dense", num_hidden_layers=1, layer_types=None
    )
    calibration = Calibration(write_text(tmp_path / "text"), samples=8, length=96)
    written = write(source, replace(options, calibration=calibration))
    original, unseen = Checkpoint.open(str(source)), write_text(tmp_path / "unseen", seed=1)
    calibrated, rounded = (
        evaluate(Checkpoint.open(str(each)), original, unseen, 2, 96).comparison.divergence
        for each in (written, write(source, options, "rounded"))
    )
    assert calibrated < 0.6 * rounded
    if options.format is GPTQ:
        assert settings_of(written).items() >= {"sym": True, "desc_act": False}.items()
        stored, module = read_tensors(written), "model.layers.0.mlp.up_proj"
        assert stored[f"{module}.g_idx"].equal(torch.arange(128).int() // 32)
        # vLLM never reads the zero points. v1 stores the 8 that it assumes as 7.
        assert (stored[f"{module}.qzeros"] == 0x77777777).all()


def test_compressed_tensors_has_the_layout_and_settings_of_its_own_tools(tmp_path):
    theirs = fixture_path("llama-w4a16")
    written = write(make_dense_twin(theirs.name, tmp_path / "dense"), Options(COMPRESSED, 4))
    assert layout(written) == layout(theirs)
    ours, expected = settings_of(written), settings_of(theirs)
    group, expected_group = (each.pop("config_groups")["group_0"] for each in (ours, expected))
    assert group.pop("weights").items() <= expected_group.pop("weights").items()
    assert group == expected_group
    assert ours == {key: expected[key] for key in expected.keys() - {"global_compression_ratio"}}


@pytest.mark.parametrize(
    ("case", "options", "ignored"),
    [
        ("phi3", Options(COMPRESSED, 8, -1, sym=False), []),
        ("qwen3-moe", Options(COMPRESSED, 4), [f"model.layers.{it}.mlp.gate" for it in (0, 2)]),
    ],
)
def test_compressed_tensors_is_served_with_merged_modules_and_experts(
    case, options, ignored, tmp_path
):
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    original = save_random_model(tmp_path / "dense", case, torch.float16, **sizes)
    written = write(tmp_path / "dense", options)
    assert settings_of(written)["ignore"] == ["lm_head", *ignored]
    assert not inspect_checkpoint(str(written)).warnings

    twin = load_into_transformers(Checkpoint.open(str(written)))
    for ours, exact in zip(twin.parameters(), original.parameters(), strict=True):
        # A grid across six standard deviations leaves an error of a step over the root of 12.
        assert (ours - exact).norm() < 6 / 2**options.bits / 12**0.5 * exact.norm()
    token_ids = list(range(3, 40))
    served, _ = run_shards(
        2, lambda group: all_logits(load(written, CpuBackend("float32", 1, group=group)), token_ids)
    )
    torch.testing.assert_close(served, twin(torch.tensor([token_ids])).logits[0], atol=2e-4, rtol=0)
