"""Quantization settings in each place and spelling, and those that differ between modules."""

import pytest
import torch

from checkpoint_files import (
    copy_fixture,
    edit_json,
    edit_tensors,
    read_json,
    read_tensors,
    write_checkpoint,
)
from clean_logits import assert_matches_transformers, assert_same_as_fixture, logprobs
from packed_matrices import fixture_cases, fixture_matrix, fixture_tensors
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.bits import pack, pack_columns, unpack, unpack_columns

COMPRESSED = fixture_cases("compressed-tensors")


def settings_of(directory):
    return read_json(directory / "config.json")["quantization_config"]


def edit_settings(directory, **changes):
    edit_json(directory / "config.json", quantization_config=settings_of(directory) | changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma2-gptq", lambda _: {"quantization_config": None}),
        ("gemma2-gptq", lambda own: {"quantization_config": own | {"quant_method": None}}),
        ("gemma2-gptq", lambda own: {"quantization_config": own | {"desc_act": None, "new": 1}}),
        ("qwen2-awq", lambda own: {"quantization_config": own | {"version": "GEMM"}}),
        ("qwen2-awq", lambda own: {"quantization_config": own | {"version": None}}),
        ("llama-w4a16", lambda own: {"quantization_config": None, "compression_config": own}),
    ],
)
def test_settings_in_each_place_and_spelling(name, changes, tmp_path):
    directory = copy_fixture(name, tmp_path)
    edit_json(directory / "config.json", **changes(settings_of(directory)))
    assert_same_as_fixture(directory, name)


def test_config_json_wins_over_a_settings_file(tmp_path):
    directory = copy_fixture("gemma2-gptq", tmp_path)
    edit_json(directory / "quantize_config.json", bits=8)
    assert_same_as_fixture(directory, "gemma2-gptq")


def test_gptq_modules_with_their_own_width_or_groups_or_none(tmp_path):
    """Three modules of the fixture are stored anew, each with the weights that it had."""
    directory = copy_fixture("gemma2-gptq", tmp_path)
    stored = read_tensors(directory)
    wider, finer, dense = (
        f"model.layers.0.{m}_proj" for m in ("self_attn.k", "mlp.up", "mlp.down")
    )
    groups = stored[f"{dense}.g_idx"].long()
    zeros = (unpack_columns(stored[f"{dense}.qzeros"], 4).float() + 1) % 16
    weight = (unpack(stored[f"{dense}.qweight"], 4) - zeros[groups]) * stored[f"{dense}.scales"][
        groups
    ]
    changes = {
        f"{wider}.qweight": pack(unpack(stored[f"{wider}.qweight"], 4), 8),
        f"{wider}.qzeros": pack_columns(unpack_columns(stored[f"{wider}.qzeros"], 4), 8),
        f"{finer}.qzeros": stored[f"{finer}.qzeros"].repeat_interleave(2, 0),
        f"{finer}.scales": stored[f"{finer}.scales"].repeat_interleave(2, 0),
        f"{finer}.g_idx": stored[f"{finer}.g_idx"] * 2 + torch.arange(128).int() // 32 % 2,
        f"{dense}.weight": weight.T,
    }
    removed = {f"{dense}.{part}": None for part in ("qweight", "qzeros", "scales", "g_idx")}
    edit_tensors(directory, changes | removed)
    with pytest.raises(UserError, match=rf"{wider}\.qweight in .* has shape"):
        logprobs(directory)
    dynamic = {
        r"+:.*\.0\..*k_proj": {"bits": 8},
        r".*\.0\..*up": {"group_size": 32},
        "-:.*down": {},
    }
    edit_settings(directory, dynamic=dynamic)
    assert_matches_transformers(directory, "gemma2-gptq")


@pytest.mark.parametrize(("name", "hidden"), [("qwen2-gptq", 192), ("gemma2-gptq", 128)])
def test_a_quantized_gptq_head_is_used_even_if_tied(name, hidden, tmp_path):
    directory, random = copy_fixture(name, tmp_path), torch.Generator().manual_seed(0)
    values = torch.randint(256, (hidden, 512), generator=random)
    scales = (torch.rand(1, 512, generator=random) / 500).half()
    edit_tensors(directory, {"lm_head.weight": ((values - 128) * scales.float()).T})
    edit_json(directory / "config.json", tie_word_embeddings=False)
    expected = logprobs(directory)

    zeros = pack_columns(torch.full((1, 512), 127), 8)
    head = {"weight": None, "qweight": pack(values, 8), "qzeros": zeros, "scales": scales}
    edit_tensors(directory, {f"lm_head.{part}": tensor for part, tensor in head.items()})
    edit_settings(directory, lm_head=True, dynamic={"lm_head": {"bits": 8, "group_size": -1}})
    edit_json(directory / "config.json", tie_word_embeddings=name == "gemma2-gptq")
    torch.testing.assert_close(logprobs(directory), expected, atol=1e-4, rtol=0)


def test_overrides_that_are_unusable_or_ambiguous_are_refused(tmp_path):
    directory = copy_fixture("gemma2-gptq", tmp_path)
    edit_settings(directory, dynamic={".*mlp": {"bits": 5}})
    with pytest.raises(UserError, match=r"`bits` in `\.\*mlp` of `dynamic` .* is 5"):
        logprobs(directory)
    edit_settings(directory, dynamic={".*mlp": {"group_size": 96}})
    edit_tensors(directory, {"model.layers.0.self_attn.q_proj.g_idx": None})
    with pytest.raises(UserError, match="q_proj fit groups of 64 or 96 inputs"):
        logprobs(directory)


def test_each_module_finds_its_own_config_group(tmp_path):
    parts = {name: fixture_tensors(case) for name, case in COMPRESSED.items()}
    expected = {name: tensors.pop("weight").T for name, tensors in parts.items()}
    tensors = {f"{name}.{part}": it for name in parts for part, it in parts[name].items()}
    groups = {name: {"targets": [name], "weights": case} for name, case in COMPRESSED.items()}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, tensors, quantization_config=settings))
    for name, weight in expected.items():
        assert torch.equal(checkpoint.matrix(name, *weight.shape).dequantize().half(), weight)
    checkpoint.check_all_read()


@pytest.mark.parametrize("name", COMPRESSED)
def test_the_slices_of_compressed_tensors_are_parts_of_the_decoded_matrix(name, tmp_path):
    _, _, expected = fixture_matrix(COMPRESSED[name], tmp_path)
    checkpoint, inputs = Checkpoint.open(str(tmp_path)), len(expected)
    order = checkpoint.input_order("layer", inputs)
    order = torch.arange(inputs) if order is None else order

    def read(region):
        return checkpoint.matrix("layer", *expected.shape, region).dequantize().half()

    for start, stop in [(0, 32), (32, 96), (96, inputs)]:
        assert torch.equal(read(WeightSlice(range(start, stop))), expected[order[start:stop]])
    for columns in (slice(21), slice(21, 43), slice(43, None), torch.tensor([63, 33, 40])):
        assert torch.equal(read(WeightSlice(None, columns)), expected[:, columns])


@pytest.mark.parametrize(
    ("settings", "group", "weights", "message"),
    [
        ({"format": "marlin-24"}, {}, {}, '`format` .* is "marlin-24"'),
        ({"format": "float-quantized"}, {}, {}, '`type` .* is "int"'),
        ({"format": "mixed-precision"}, {"format": "nvfp4"}, {}, '`format` in `group_0` .*"nvfp4"'),
        ({"transform_config": {"config_groups": {}}}, {}, {}, "rotated weights"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, {}, "sparse storage"),
        ({"config_groups": {}}, {}, {}, "`config_groups`"),
        ({}, {}, {"type": "float"}, '`type` .* is "float"'),
        ({}, {}, {"num_bits": 2}, "`num_bits` .* is 2"),
        ({}, {}, {"strategy": "block"}, '`strategy` .* is "block"'),
        ({}, {}, {"num_bits": 8}, r"weight_packed in .* has shape"),
        ({}, {}, {"symmetric": False}, "weight_zero_point is missing"),
        ({}, {}, {"actorder": "group"}, "weight_g_idx is missing"),
    ],
)
def test_other_compressed_tensors_are_refused_by_name(settings, group, weights, message, tmp_path):
    directory = copy_fixture("llama-w4a16", tmp_path)
    own = settings_of(directory)["config_groups"]["group_0"]
    own |= group | {"weights": own["weights"] | weights}
    edit_settings(directory, **{"config_groups": {"group_0": own}} | settings)
    with pytest.raises(UserError, match=message):
        logprobs(directory)


def test_w4a8_is_served_as_w4a16(tmp_path):
    directory = copy_fixture("llama-w4a16", tmp_path)
    expected, activations = logprobs(directory), {"input_activations": {"num_bits": 8}}
    groups = {"group_0": settings_of(directory)["config_groups"]["group_0"] | activations}
    edit_settings(directory, config_groups=groups | {"attention": activations})
    assert logprobs(directory).equal(expected)


def test_a_quantized_embedding_table_is_refused_by_name(tmp_path):
    directory = copy_fixture("llama-w4a16", tmp_path)
    table = {"weight": None, "weight_packed": torch.zeros(512, 32).int()}
    edit_tensors(directory, {f"model.embed_tokens.{part}": it for part, it in table.items()})
    with pytest.raises(UserError, match=r"embed_tokens is quantized .* must be dense"):
        logprobs(directory)
