"""Packed weights with offsets, codebooks, nested scales and groups of 16."""

from dataclasses import replace

import pytest
import torch

from packed_matrices import BLOCK_KINDS, block_matrix
from text_generation_server.weights import WIDTHS
from text_generation_server.weights.bits import pack, pack_rows
from text_generation_server.weights.codebooks import E2M1


@pytest.mark.parametrize("bits", WIDTHS)
def test_rows_pack_as_columns_do(bits):
    values = torch.randint(2**bits, (300, 2048), dtype=torch.uint8)
    assert pack_rows(values, bits).equal(pack(values.T, bits))


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_cutting_and_joining_change_no_weight(kind):
    matrix, expected = block_matrix(kind, 768, 50)
    assert matrix.dequantize().equal(expected)
    columns = torch.randperm(50)[:20]
    parts = matrix.select_columns(columns), matrix.select_columns(slice(7, 30))
    joined = parts[0].concat(parts[1:])
    assert joined.dequantize().equal(torch.cat([expected[:, columns], expected[:, 7:30]], dim=1))
    for start, stop in [(0, 96), (32, 64), (96, 768), (256, 640), (384, 768)]:
        rows = matrix.slice_rows(start, stop).without_permutation()
        assert rows.dequantize().equal(expected[start:stop])


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ("Q4_K", "IQ4_XS", "only some have offsets"),
        ("Q4_1", "Q4_K", "their scales are stored differently"),
        ("IQ4_NL", "MXFP4", "their codebooks differ"),
        ("MXFP4", "NVFP4", "their row groups differ"),
    ],
)
def test_unlike_matrices_are_not_joined(first, second, reason):
    matrices = [block_matrix(kind, 256, 8)[0] for kind in (first, second)]
    assert matrices[0].concat_refusal(matrices[1]) == reason


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("Q4_1", {"codebook": E2M1}, "exclude each other"),
        ("Q3_K", {"codebook": E2M1}, "one value for each code"),
        ("FP8", {"codebook": torch.zeros(256)}, "at most 16 values"),
        ("NF4", {"scales": torch.zeros(8, 8)}, "must be"),
        ("Q4_K", {"offsets": torch.zeros(8, 8)}, "stored as the scales are"),
    ],
)
def test_parts_that_do_not_fit_are_refused(kind, change, reason):
    with pytest.raises(ValueError, match=reason):
        replace(block_matrix(kind, 256, 8)[0], **change)
