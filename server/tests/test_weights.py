"""Properties of the bit streams and the matrix types, over generated shapes, widths and groups."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from text_generation_server.weights import WIDTHS, CodedScales, DenseWeight, Group, PackedWeight
from text_generation_server.weights.bits import gather, pack, unpack

examples = settings(deadline=None, max_examples=40)
widths = st.sampled_from(WIDTHS)
generators = st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))


def pack_with_big_integers(values, bits):
    streams = [sum(v << (i * bits) for i, v in enumerate(column)) for column in values.T.tolist()]
    shifts = range(0, len(values) * bits, 32)
    return torch.tensor([[s >> shift & 0xFFFFFFFF for s in streams] for shift in shifts]).int()


@st.composite
def matrices(draw):
    """A packed matrix, and the dense one that it stands for, worked out row by row."""
    random = draw(generators)
    group = st.builds(Group, st.sampled_from([32, 64, 96]), widths)
    groups = tuple(draw(st.lists(group, min_size=1, max_size=4)))
    shape = (len(groups), draw(st.integers(2, 9)))
    values = [torch.randint(2**g.bits, (g.rows, shape[1]), generator=random) for g in groups]
    scales = real_scales = torch.rand(shape, generator=random).half()
    if draw(st.booleans()):
        codes = torch.randint(16, shape, generator=random)
        units = scales[:, :1].expand(shape)
        scales, real_scales = CodedScales(codes.byte(), units), units * (codes + 1) ** 2
    zeros, real_zeros = None, [2 ** (g.bits - 1) for g in groups]
    if draw(st.booleans()):
        zeros = real_zeros = torch.randint(4, shape, generator=random).byte()
    parts = zip(values, real_zeros, real_scales, strict=True)
    dense = torch.cat([(value - zero) * scale.float() for value, zero, scale in parts])
    permutation = torch.randperm(len(dense), generator=random) if draw(st.booleans()) else None
    if permutation is not None:
        dense = dense[permutation.argsort()]
    words = torch.cat([pack(v, g.bits) for v, g in zip(values, groups, strict=True)])
    return PackedWeight(words, groups, scales, zeros, permutation, len(dense)), dense


@examples
@given(widths, st.integers(1, 100), generators)
def test_streams_are_little_endian_without_gaps(bits, count, random):
    values = torch.randint(2**bits, (count, 3), generator=random).byte()
    words = pack_with_big_integers(values, bits)
    assert torch.equal(pack(values, bits), words)
    assert torch.equal(unpack(words, bits)[:count], values)


@examples
@given(widths, st.integers(1, 100), st.integers(1, 5), st.sampled_from([1, 7, 12_000]), generators)
def test_gather_reorders_packed_rows(bits, count, blocks, columns, random):
    values = torch.randint(2**bits, (count, columns), generator=random, dtype=torch.uint8)
    rows = torch.randint(count, (32 * blocks,), generator=random)
    assert torch.equal(gather(pack(values, bits), bits, rows), pack(values[rows], bits))


@examples
@given(matrices())
def test_dequantize_follows_the_definition(case):
    matrix, dense = case
    assert torch.equal(matrix.dequantize(), dense)


@examples
@given(matrices(), st.data())
def test_row_slices_add_up_to_the_matrix(case, data):
    matrix, dense = case
    starts = data.draw(st.sets(st.sampled_from(range(0, matrix.stored_rows, 32))))
    bounds = sorted(starts | {0, matrix.stored_rows})
    slices = [matrix.slice_rows(start, stop) for start, stop in pairwise(bounds)]
    assert torch.equal(sum(part.dequantize() for part in slices), dense)
    for part in slices:
        assert torch.equal(part.without_permutation().dequantize(), dense[part.permutation])


@examples
@given(matrices(), st.data())
def test_any_columns_can_be_selected(case, data):
    matrix, dense = case
    column = st.integers(0, matrix.out_features - 1)
    columns = torch.tensor(data.draw(st.lists(column, min_size=1)))
    for each in (matrix, DenseWeight(dense.T)):
        assert torch.equal(each.select_columns(columns).dequantize(), dense[:, columns])


@examples
@given(matrices(), st.data())
def test_concatenation_keeps_every_column(case, data):
    matrix, dense = case
    middle = data.draw(st.integers(1, matrix.out_features - 1))
    for each in (matrix, DenseWeight(dense.T)):
        left, right = each.select_columns(slice(middle)), each.select_columns(slice(middle, None))
        assert torch.equal(right.concat([left]).dequantize(), dense.roll(-middle, dims=1))


@examples
@given(matrices(), matrices())
def test_matrices_concatenate_only_if_their_rows_line_up(first, second):
    (matrix, dense), (other, _) = first, second
    order = torch.arange(len(dense)) if matrix.permutation is None else matrix.permutation
    misfits = [replace(matrix, permutation=order.flip(0)), DenseWeight(dense.T)]
    for misfit in misfits + [other] * (other.groups != matrix.groups):
        assert matrix.concat_refusal(misfit)
        with pytest.raises(ValueError, match="cannot be concatenated"):
            matrix.concat([misfit])


def test_concatenated_codes_keep_their_own_units():
    def constant(unit):
        scales = CodedScales(torch.ones(1, 1).byte(), torch.tensor([[unit]]).half())
        return PackedWeight(torch.zeros(4, 1).int(), (Group(32, 4),), scales, None, None, 32)

    assert constant(0.5).concat([constant(2.0)]).dequantize()[0].tolist() == [-16, -64]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"groups": (Group(48, 4),)}, "whole blocks"),
        ({"groups": (Group(32, 7),)}, "whole blocks"),
        ({"groups": (Group(32, 3),)}, "packed rows"),
        ({"scales": torch.ones(3, 2)}, "groups, columns"),
        ({"in_features": 31}, "cover the inputs"),
    ],
)
def test_inconsistent_matrices_cannot_be_built(change, problem):
    matrix = PackedWeight(
        torch.zeros(4, 2).int(), (Group(32, 4),), torch.ones(1, 2), None, None, 32
    )
    with pytest.raises(ValueError, match=problem):
        replace(matrix, **change)
