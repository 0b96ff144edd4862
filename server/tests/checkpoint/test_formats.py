"""Each format's reader, against matrices decoded by the format's own tools."""

import re

import pytest
import torch

from checkpoint_files import read_tensors
from packed_matrices import fixture_cases, fixture_matrix, fixture_tensors, load_matrix
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.base import shares_permutation
from text_generation_server.weights.bits import pack, pack_columns

CASES = fixture_cases("exl2", "gptq", "awq", "compressed-tensors")
PACKED = re.compile(
    r"layer\.(q_\w+|qweight|qzeros|scales|g_idx|weight_(packed|scale|shape|zero_point|g_idx))"
)


@pytest.mark.parametrize("name", CASES)
def test_fixture_matrices_decode_bit_for_bit(name, tmp_path):
    matrix, _, expected = fixture_matrix(CASES[name], tmp_path)
    decoded = matrix.dequantize().half()
    assert torch.equal(decoded.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("name", CASES)
def test_a_header_describes_the_matrix(name, tmp_path):
    matrix, _, _ = fixture_matrix(CASES[name], tmp_path)
    checkpoint = Checkpoint.open(str(tmp_path))
    meta, stored_bytes, _ = checkpoint.matrix_header(
        "layer", matrix.in_features, matrix.out_features
    )
    assert (meta.groups, meta.zeros is None) == (matrix.groups, matrix.zeros is None)
    assert shares_permutation(matrix, meta)
    packed = {
        key: tensor for key, tensor in read_tensors(tmp_path).items() if PACKED.fullmatch(key)
    }
    assert stored_bytes == sum(tensor.nbytes for tensor in packed.values())


@pytest.mark.parametrize("name", fixture_cases("exl2"))
def test_exl2_groups_are_those_of_the_converter(name, tmp_path):
    case = CASES[name]
    expected = list(zip(case["group_rows"], case["group_bits"], strict=True))
    assert list(load_matrix(tmp_path, case, fixture_tensors(case)).groups) == expected


@pytest.mark.parametrize("name", fixture_cases("gptq"))
def test_symmetric_zeros_and_plain_orders_are_not_stored(name, tmp_path):
    case = CASES[name]
    matrix = load_matrix(tmp_path, case, fixture_tensors(case))
    is_scattered = case["desc_act"] and not case["static_groups"] and case["group_size"] != -1
    assert (matrix.zeros is None) == case["sym"]
    assert (matrix.permutation is not None) == is_scattered


@pytest.mark.parametrize(
    ("bits", "inputs", "group_size", "order"),
    [(4, 96, 16, "plain"), (4, 72, 48, "plain"), (3, 96, 40, "act"), (8, 64, 8, "any")],
)
def test_groups_that_are_not_whole_blocks_are_padded(bits, inputs, group_size, order, tmp_path):
    torch.manual_seed(0)
    count = -(-inputs // group_size)
    group_of = {
        "plain": torch.arange(inputs) // group_size,
        "act": torch.randperm(inputs) // group_size,
        "any": torch.randint(1, count, (inputs,)),  # Uneven groups, the first one empty.
    }[order]
    values, zeros = torch.randint(2**bits, (inputs, 32)), torch.randint(2**bits, (count, 32))
    scales = torch.rand(count, 32).half()
    case = {"quant_method": "gptq", "format": "gptq_v2", "bits": bits, "group_size": group_size}
    parts = {
        "qweight": pack(values, bits),
        "qzeros": pack_columns(zeros, bits),
        "scales": scales,
        "g_idx": group_of.int(),
    }
    matrix = load_matrix(tmp_path, case | {"in_features": inputs, "out_features": 32}, parts)
    assert matrix.stored_rows > inputs
    assert torch.equal(matrix.dequantize(), (values - zeros[group_of]) * scales[group_of].float())


@pytest.mark.parametrize(
    ("name", "part", "index", "value", "problem"),
    [
        ("b4_g32", "q_groups", 2, 7, "7 bits"),
        ("b4_g32", "q_groups", 1, 4, "offsets from 0"),
        ("b4_g32", "q_groups", 3, 5, "5 packed rows"),
        ("b4_g32", "q_groups", 5, 0, "-4 packed rows"),
        ("b4_g32", "q_groups", 0, 2, "covers 288 rows"),
        ("b4_g32", "q_invperm", 0, 256, "not a permutation"),
        ("b4_g32", "q_invperm", slice(2), 3, "not a permutation"),
        ("b4_g32", "q_scale_max", 1, float("inf"), "not finite"),
        ("v1_b4_g32_asym", "g_idx", 5, 8, "outside 0 to 7"),
        ("v1_b4_g32_asym", "g_idx", 5, -1, "outside 0 to 7"),
        ("v1_b4_g32_asym", "scales", 0, float("nan"), "not finite"),
        ("gemm_g64", "scales", 0, float("nan"), "not finite"),
        ("b4_g32_sym_actorder_group", "weight_g_idx", 5, 4, "outside 0 to 3"),
        ("b4_g32_sym_actorder_group", "weight_scale", 0, float("inf"), "not finite"),
        ("b4_g32_sym_actorder_group", "weight_shape", 1, 120, r"says \[64, 120\]"),
    ],
)
def test_impossible_values_are_refused_by_name(name, part, index, value, problem, tmp_path):
    parts = fixture_tensors(CASES[name])
    parts[part][index] = value
    with pytest.raises(UserError, match=rf"layer\.{part} in .*model\.safetensors .*{problem}"):
        load_matrix(tmp_path, CASES[name], parts)


def test_three_bit_zeros_by_gptqmodel_load_only_when_visibly_right(tmp_path):
    case = CASES["v1_b3_g128_sym"] | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    parts = fixture_tensors(CASES["v1_b3_g128_sym"])
    assert torch.equal(load_matrix(tmp_path, case, parts).dequantize().T.half(), parts["weight"])
    faulty_fields = torch.tensor([0] * 10 + [4] + [3] * 11 + [2] * 10).repeat(2, 2)
    with pytest.raises(UserError, match="3-bit v1 zero points by GPTQModel"):
        load_matrix(tmp_path, case, parts | {"qzeros": pack_columns(faulty_fields, 3)})
