"""The EXL3 reader and trellis weights, against the matrices that exllamav3 decoded."""

import hashlib
import json
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from checkpoint_files import FIXTURES, fixture_path, read_json, write_checkpoint
from stand_in_hub import MODEL, files_of, serving_hub
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import DenseWeight
from text_generation_server.weights.hadamard import hadamard

CASES = {case["name"]: case for case in read_json(FIXTURES / "exl3/layers.json")}
STORED = load_file(FIXTURES / "exl3/layers.safetensors")
PADDED = CASES["padded_bias"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint.open(write_checkpoint(tmp_path_factory.mktemp("exl3"), STORED))


def sizes(case):
    return case["name"], case["in_features"], case["out_features"]


def assert_is_part(matrix, name, inputs=slice(None), outputs=slice(None)):
    """exllamav3 rounds its weights to float16 four times."""
    expected = STORED[f"{name}.expected"].float().T
    atol = 0.002 * expected.abs().max()
    torch.testing.assert_close(matrix.dequantize(), expected[inputs][:, outputs], atol=atol, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_matrix_decodes_as_in_exllamav3(checkpoint, name):
    case = CASES[name]
    matrix = checkpoint.matrix(*sizes(case))
    assert (matrix.bits, matrix.codebook) == (case["bits"], case["codebook"])
    assert matrix.inner(slice(16))[:16].equal(STORED[f"{name}.first_tile"])
    assert hashlib.sha256(matrix.inner().numpy().tobytes()).hexdigest() == case["inner_sha256"]
    assert_is_part(matrix, name)
    bias = checkpoint.bias(name, case["out_features"])
    assert bias.equal(STORED[f"{name}.bias"][: matrix.out_features]) if case["bias"] else not bias


@pytest.mark.parametrize("name", ["k3_5_mul1", "k2_mcg", "padded_bias", "packed_signs"])
def test_a_header_counts_the_stored_tensors(checkpoint, name):
    weight, stored_bytes, widths = checkpoint.matrix_header(*sizes(CASES[name]))
    others = (".expected", ".first_tile", ".bias")
    own = [key for key in STORED if key.startswith(f"{name}.") and not key.endswith(others)]
    assert stored_bytes == sum(STORED[key].nbytes for key in own)
    assert json.dumps(widths) == json.dumps([CASES[name]["bits"]])
    assert (name, weight.in_features, weight.out_features) == sizes(CASES[name])


@pytest.mark.parametrize("name", ["padded_bias", "tall", "wide_bias", "packed_signs"])
def test_any_slice_is_exact_and_keeps_only_the_blocks_that_it_touches(checkpoint, name):
    _, inputs, outputs = shape = sizes(CASES[name])
    for start, stop in pairwise(sorted({0, 1, 100, 128, min(131, inputs), inputs})):
        matrix = checkpoint.matrix(*shape, WeightSlice(range(start, stop)))
        assert_is_part(matrix, name, inputs=slice(start, stop))
        assert matrix.stored_rows == 128 * len({row // 128 for row in range(start, stop)})
    for columns in (slice(64), slice(70, None), torch.tensor([outputs - 1, 3, 2])):
        matrix = checkpoint.matrix(*shape, WeightSlice(columns=columns))
        assert_is_part(matrix, name, outputs=columns)
        assert matrix.stored_columns == 128 * len((torch.arange(outputs)[columns] // 128).unique())
        assert_is_part(checkpoint.matrix(*shape).select_columns(columns), name, outputs=columns)


def test_whole_blocks_need_no_indices(checkpoint):
    rows = checkpoint.matrix(*sizes(CASES["tall"]), WeightSlice(range(128, 256)))
    columns = checkpoint.matrix(*sizes(CASES["wide_bias"]), WeightSlice(columns=slice(128, 256)))
    assert rows.permutation is rows.columns is columns.permutation is columns.columns is None


def test_a_padded_matrix_can_read_other_inputs(checkpoint):
    inputs = PADDED["in_features"]
    order = torch.randperm(inputs + 5, generator=torch.Generator().manual_seed(0))
    matrix = checkpoint.matrix(*sizes(PADDED))
    moved = matrix.with_permutation(order[:inputs], inputs + 5).dequantize()
    assert moved[order[:inputs]].equal(matrix.dequantize())
    assert not moved[order[inputs:]].any()


def test_trellises_decline_to_be_concatenated(checkpoint):
    matrix = checkpoint.matrix(*sizes(PADDED))
    assert matrix.concat_refusal(DenseWeight(torch.ones(1, 1))) == "only some are quantized"
    with pytest.raises(ValueError, match="its own input"):
        matrix.concat([matrix])


def test_the_transform_is_the_hadamard_matrix_in_natural_order():
    signs = [[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]
    expected = torch.block_diag(*[torch.tensor(signs) / 128**0.5] * 2)
    torch.testing.assert_close(hadamard(torch.eye(256)), expected)
    torch.testing.assert_close(hadamard(torch.eye(256)[:, :3], dim=0), expected[:, :3])


def test_a_projection_left_at_16_bits_loses_its_padding(tmp_path):
    weight = torch.randn(128, 256).half()
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, STORED | {"kept.weight": weight}))
    assert checkpoint.matrix("kept", 200, 70).weight.equal(weight[:70, :200])


def tiles(length):
    return torch.zeros(8, 8, length, dtype=torch.int16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trellis": tiles(64).int()}, r"trellis in .* has type I32"),
        ({"trellis": tiles(64)[:7]}, r"shape \[7, 8, 64\], not \[8, 8, any\]"),
        ({"trellis": tiles(0)}, "has 0 bits a weight"),
        ({"trellis": tiles(72)}, "has 4.5 bits a weight"),
        ({"trellis": tiles(144)}, "has 9 bits a weight"),
        ({"trellis": tiles(56), "mul1": None}, "3.5 bits a weight, but the 3inst codebook"),
        ({"suh": None}, r"k4_mul1\.suh is missing"),
        ({"suh": torch.ones(128)}, r"suh in .* has type F32"),
        ({"svh": torch.ones(127).half()}, r"svh in .* has shape \[127\]"),
        ({"svh": torch.full((128,), torch.inf).half()}, r"svh in .* not finite"),
        ({"svh": None, "sv": torch.ones(7, dtype=torch.int16)}, r"sv in .* has shape \[7\]"),
        ({"mcg": STORED["k4_mcg.mcg"]}, r"names one codebook, and k4_mul1\.mul1 another"),
        ({"mul1": torch.tensor(5, dtype=torch.int32)}, "multiplier 0x5, but only 0x83dcd12d"),
        ({"mul1": torch.ones(2, dtype=torch.int32)}, r"mul1 in .* has shape \[2\]"),
        ({"mul1": torch.tensor(1.0)}, r"mul1 in .* has type F32"),
    ],
)
def test_damage_is_named(changes, message, tmp_path):
    own = {name: tensor for name, tensor in STORED.items() if name.startswith("k4_mul1.")}
    own |= {f"k4_mul1.{suffix}": tensor for suffix, tensor in changes.items()}
    with pytest.raises(UserError, match=message):
        Checkpoint.open(write_checkpoint(tmp_path, own)).matrix("k4_mul1", 128, 128)


OTHER_LAYOUTS = pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("model.embed_tokens.trellis", "a quantized embedding table"),
        ("model.layers.0.mlp.up_proj.slice.1.trellis", "an MLP that is cut into slices"),
    ],
)


@OTHER_LAYOUTS
def test_other_layouts_are_refused_by_name(name, layout, tmp_path):
    with pytest.raises(UserError, match=rf"has {layout} \({name} in {tmp_path}"):
        Checkpoint.open(write_checkpoint(tmp_path, {name: tiles(64)}))


@OTHER_LAYOUTS
def test_the_settings_refuse_them_before_the_download(name, layout, tmp_path, monkeypatch):
    source = fixture_path("qwen3-exl3")
    settings = read_json(source / "quantization_config.json")
    settings["tensor_storage"][name.removesuffix(".trellis")] = {"stored_tensors": {name: {}}}
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["main"] = files_of(source)
        hub.branches["main"]["quantization_config.json"] = json.dumps(settings).encode()
        with pytest.raises(UserError, match=layout):
            Checkpoint.open(MODEL)
        assert not [name for name in hub.sent if name.endswith(".safetensors")]
