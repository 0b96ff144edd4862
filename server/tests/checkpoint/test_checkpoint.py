"""Whole checkpoints: detection, the head, surplus tensors, and the errors for damaged files."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_files import (
    FIXTURES,
    copy_fixture,
    edit_json,
    edit_tensors,
    fixture_path,
    read_tensors,
)
from dequantized import load_into_transformers
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.layers.bind import Loader
from text_generation_server.models import describe
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import DenseWeight, PackedWeight
from text_generation_server.weights.base import shares_permutation

CHECKPOINTS = sorted(path.parent.name for path in FIXTURES.glob("*/*/config.json"))
Q_PROJ = "model.layers.0.self_attn.q_proj"


def open_checkpoint(directory, **options):
    return Checkpoint.open(str(directory), **options)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_fixture_checkpoints_give_the_expected_logits(name):
    format_name = fixture_path(name).parent.name
    checkpoint = open_checkpoint(fixture_path(name), quantize=format_name)
    assert (checkpoint.format_name, checkpoint.is_quantized) == (format_name, True)
    model = load_into_transformers(checkpoint)
    checkpoint.check_all_read()
    expected = load_file(f"{fixture_path(name)}.expected.safetensors")
    logits = model(expected["input_ids"][None]).logits[0]
    torch.testing.assert_close(logits, expected["logits"], atol=1e-3, rtol=0)


def test_one_layer_of_the_qwen2_fixture_lines_up_and_one_does_not():
    checkpoint = open_checkpoint(fixture_path("qwen2-exl2"))
    for layer, lines_up in enumerate([False, True]):
        query = checkpoint.matrix(f"model.layers.{layer}.self_attn.q_proj", 256, 256)
        value = checkpoint.matrix(f"model.layers.{layer}.self_attn.v_proj", 256, 128)
        assert shares_permutation(query, value)
        assert (query.concat_refusal(value) is None) == lines_up


@pytest.mark.parametrize(
    ("name", "tied", "kind"),
    [
        ("gemma2-exl2", True, PackedWeight),
        ("gemma2-awq", True, type(None)),
        ("gemma2-gptq", True, type(None)),
        ("gemma2-awq", False, DenseWeight),
    ],
)
def test_the_head_is_chosen_by_its_tensors_and_the_config(name, tied, kind):
    assert isinstance(read_head(name, tied), kind)


def read_head(name, tied):
    """None where the embedding table serves as the head."""
    checkpoint = open_checkpoint(fixture_path(name))
    decoder = replace(describe(checkpoint.config), is_tied=tied)
    if decoder.shares_embedding(checkpoint):
        return None
    return Loader(checkpoint, ReferenceBackend()).read_head(decoder.head, None).weight


def test_a_missing_untied_head_is_an_error():
    with pytest.raises(UserError, match=r"lm_head\.weight is missing from .*model\.safetensors"):
        read_head("gemma2-gptq", tied=False)


def test_a_bias_of_zeros_counts_as_none():
    checkpoint = open_checkpoint(fixture_path("qwen2-gptq"))
    assert checkpoint.bias(Q_PROJ, 192).any()
    assert checkpoint.bias("model.layers.0.self_attn.o_proj", 192) is None


def test_settings_are_found_among_the_tensors_last(tmp_path):
    directory = copy_fixture("gemma2-gptq", tmp_path)
    expected = open_checkpoint(directory).matrix(Q_PROJ, 128, 256).dequantize()
    edit_json(directory / "config.json", quantization_config=None)
    edit_tensors(directory, {"gptq_bits": torch.tensor([8])})
    assert torch.equal(open_checkpoint(directory).matrix(Q_PROJ, 128, 256).dequantize(), expected)

    (directory / "quantize_config.json").unlink()
    edit_tensors(directory, {"gptq_bits": torch.tensor([4]), "gptq_groupsize": torch.tensor(64)})
    assert torch.equal(open_checkpoint(directory).matrix(Q_PROJ, 128, 256).dequantize(), expected)

    edit_tensors(directory, {"gptq_bits": None, "gptq_groupsize": None})
    with pytest.raises(UserError, match="look like gptq or awq, but their settings are missing"):
        open_checkpoint(directory)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, '"marlin"'),
        ({"quant_method": "gptq", "format": "bitblas"}, '"bitblas"'),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, '"int16"'),
        ({"quant_method": "gptq", "bits": 5}, "`bits` .* is 5"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "`group_size` .* is 0"),
        ({"quant_method": "awq", "version": "GEMV_FAST"}, '"GEMV_FAST"'),
        ({"quant_method": "awq", "bits": 8}, "`bits` .* is 8"),
        ({"quant_method": "eetq"}, "eetq .* not supported"),
        ({"quant_method": "exl2"}, r"says exl2, but no tensor's name ends in \.q_weight"),
    ],
)
def test_other_layouts_are_refused_by_name(settings, message, tmp_path):
    directory = copy_fixture("gemma2-gptq", tmp_path)
    edit_json(directory / "config.json", quantization_config=settings)
    with pytest.raises(UserError, match=message):
        open_checkpoint(directory)


@pytest.mark.parametrize(
    ("name", "requested", "message"),
    [
        ("llama-exl2", "gptq", "--quantize gptq contradicts .* is exl2"),
        ("llama-awq", "gptq", "--quantize gptq contradicts .* is awq"),
        ("qwen2-gptq", "eetq", "--quantize eetq contradicts .* is gptq"),
        ("qwen2-gptq", "marlin", "--quantize marlin is not supported"),
    ],
)
def test_a_contradicting_flag_names_both_formats(name, requested, message):
    with pytest.raises(UserError, match=message):
        open_checkpoint(fixture_path(name), quantize=requested)


def test_modules_are_packed_or_dense_one_by_one(tmp_path):
    directory = copy_fixture("gemma2-awq", tmp_path)
    weight = torch.randn(256, 128).bfloat16()
    removed = {f"{Q_PROJ}.{part}": None for part in ("qweight", "qzeros", "scales")}
    edit_tensors(directory, removed | {f"{Q_PROJ}.weight": weight})
    checkpoint = open_checkpoint(directory)
    assert torch.equal(checkpoint.matrix(Q_PROJ, 128, 256).weight, weight)
    assert isinstance(checkpoint.matrix("model.layers.1.self_attn.q_proj", 128, 256), PackedWeight)
    assert checkpoint.has_matrix(Q_PROJ)
    assert not checkpoint.has_matrix("model.layers.2.self_attn.q_proj")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (None, "is missing from"),
        (torch.zeros(2, 8).int(), r"has shape \[2, 8\], not \[2, 32\]"),
        (torch.zeros(2, 32), "has type F32, not I32"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(change, problem, tmp_path):
    directory = copy_fixture("gemma2-gptq", tmp_path)
    edit_tensors(directory, {f"{Q_PROJ}.qzeros": change})
    with pytest.raises(UserError, match=rf"{Q_PROJ}\.qzeros .*{problem}") as caught:
        open_checkpoint(directory).matrix(Q_PROJ, 128, 256)
    assert "model.safetensors" in str(caught.value)


def test_known_leftovers_are_skipped_and_others_reported(tmp_path):
    directory = copy_fixture("gemma2-exl2", tmp_path)
    unknown = {f"{Q_PROJ}.bias": torch.ones(256), "model.extra.weight": torch.ones(1)}
    edit_tensors(directory, unknown | {f"{Q_PROJ}.q_perm": torch.arange(128)})
    for stem in ("cal_data", "hidden_states", "consolidated"):
        save_file({"row.0": torch.ones(1)}, directory / f"{stem}.safetensors")
    checkpoint = open_checkpoint(directory)
    load_into_transformers(checkpoint)
    with pytest.raises(UserError, match=rf"not use model\.extra\.weight, {Q_PROJ}\.bias, found in"):
        checkpoint.check_all_read()


SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), f"{SECOND} is truncated"),
        (lambda file: file.write_bytes(b""), f"{SECOND} is truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/"), "Git LFS pointer"),
        (lambda file: file.unlink(), f"lacks {SECOND}"),
        (lambda file: [each.unlink() for each in file.parent.glob("model*")], "has no weights"),
        (lambda file: file.with_name("config.json").unlink(), r"has no config\.json"),
        (lambda file: shutil.rmtree(file.parent), "is not a directory"),
    ],
)
def test_damaged_directories_are_explained(damage, message, tmp_path):
    directory = copy_fixture("qwen2-gptq", tmp_path)
    damage(directory / SECOND)
    with pytest.raises(UserError, match=message):
        open_checkpoint(directory)


def test_weights_can_come_from_another_directory(tmp_path, monkeypatch):
    shutil.copy(fixture_path("qwen2-awq") / "config.json", tmp_path)
    monkeypatch.setenv("WEIGHTS_CACHE_OVERRIDE", str(fixture_path("qwen2-awq")))
    expected = read_tensors(fixture_path("qwen2-awq"))["model.norm.weight"]
    assert torch.equal(open_checkpoint(tmp_path).tensor("model.norm.weight", (256,)), expected)


def test_the_pipeline_tag_comes_from_the_front_matter_only(tmp_path):
    directory = copy_fixture("qwen2-awq", tmp_path)
    (directory / "README.md").write_text("---\nlicense: mit\n---\npipeline_tag: prose\n")
    assert open_checkpoint(directory).pipeline_tag is None
    (directory / "README.md").write_text("---\r\npipeline_tag: 'text-generation'\r\n---\r\n")
    assert open_checkpoint(directory).pipeline_tag == "text-generation"
