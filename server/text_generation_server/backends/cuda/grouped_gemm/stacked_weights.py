"""The matrices of many experts, stacked on the device so that one launch serves them all.

A stack has their weights end to end, and an int64 table [matrices, experts, fields] that says where
each expert's n-th matrix lies. An expert with fewer matrices has zeros in the remaining entries.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.cuda.gemm.layout import STEP_ROWS, DeviceMatrix, to_device
from text_generation_server.backends.cuda.grouped_gemm.base import ExpertMatrix, GroupedWeights
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import BLOCK_ROWS, DenseWeight, PackedWeight

_WIDEST_LOAD = 16


class DenseStack(NamedTuple):
    table: Tensor
    """Fields: first column, columns, and over `multiple` the first weight, first input, inputs."""
    widest: int
    weights: Tensor
    """Flat, with each matrix as [columns, inputs]."""
    multiple: int
    """The kernel multiplies by it again, which shows the compiler how wide its loads may be."""


class PackedStack(NamedTuple):
    """`DeviceMatrix`es with the same padded columns, and the same types of scales and zeros."""

    table: Tensor
    """Fields: first column, columns; then per format first block, blocks, first line, first group.

    A line is four words of every column, so a step of `layout.py` has one line for each bit.
    """
    widest: int
    permutations: Tensor | None
    """int32 [matrices, experts, stored rows], if any matrix has a permutation."""
    arguments: tuple[object, ...]
    """The kernel's arguments from `words` to `SCALE_BITS`."""


class _SegmentFormat(NamedTuple):
    """The kernel has one loop for each of these, which decodes at most one segment of a matrix."""

    bits: int
    group_rows: int
    repeat: int
    """How many earlier segments of the same matrix have the same `bits` and `group_rows`."""


class _Packed(NamedTuple):
    expert: int
    first_column: int
    matrix: DeviceMatrix


_Owned = Sequence[tuple[int, ExpertMatrix]]
"""Matrices of one encoding, each with the index of its expert."""


def stack_weights(weights: GroupedWeights, target: Target) -> list[DenseStack | PackedStack]:
    stacks: list[DenseStack | PackedStack] = []
    owned = [(expert, matrix) for expert, own in enumerate(weights.experts) for matrix in own]
    for encoding, stack in STACKERS.items():
        if alike := [(expert, it) for expert, it in owned if it.weight.encoding == encoding]:
            stacks += stack(alike, len(weights.experts), target)
    return stacks


def _stack_dense(owned: _Owned, num_experts: int, target: Target) -> list[DenseStack]:
    bounds = [end for _, matrix in owned for end in (matrix.inputs.start, matrix.inputs.stop)]
    multiple = math.gcd(_WIDEST_LOAD, *bounds)
    tensors = [cast(DenseWeight, matrix.weight).weight for _, matrix in owned]
    weights = torch.empty(sum(map(torch.numel, tensors)), dtype=target.dtype, device=target.device)
    entries, start = [], 0
    for (expert, matrix), tensor in zip(owned, tensors, strict=True):
        places = [value // multiple for value in (start, matrix.first_input, tensor.shape[1])]
        entries.append((expert, torch.tensor([matrix.first_column, len(tensor), *places])))
        weights[start : (start := start + tensor.numel())] = tensor.flatten()
    table = _table(entries, num_experts).to(target.device)
    return [DenseStack(table, max(map(len, tensors)), weights, multiple)]


def _stack_packed(owned: _Owned, num_experts: int, target: Target) -> list[PackedStack]:
    alike: defaultdict[tuple[object, ...], list[_Packed]] = defaultdict(list)
    for expert, (weight, first_column, _) in owned:
        matrix = to_device(cast(PackedWeight, weight), None, target.device)
        key = (matrix.columns, matrix.scale_bits, matrix.zeros is None)
        alike[key].append(_Packed(expert, first_column, matrix))
    return [_packed_stack(packed, num_experts) for packed in alike.values()]


STACKERS: dict[str, Callable[[_Owned, int, Target], Sequence[DenseStack | PackedStack]]] = {
    PackedWeight.encoding: _stack_packed,
    DenseWeight.encoding: _stack_dense,
}


def _packed_stack(packed: Sequence[_Packed], num_experts: int) -> PackedStack:
    matrices = [each.matrix for each in packed]
    formats = sorted({each for matrix in matrices for each in _formats(matrix)})
    entries, line, group = [], 0, 0
    for expert, first_column, matrix in packed:
        places, block = dict.fromkeys(formats, (0, 0, 0, 0)), 0
        for own_format, segment in zip(_formats(matrix), matrix.segments, strict=True):
            places[own_format] = (block, segment.rows // BLOCK_ROWS, line, group)
            block += segment.rows // BLOCK_ROWS
            line += segment.steps * segment.bits
            group += segment.steps * STEP_ROWS // segment.group_rows
        fields = [field for place in places.values() for field in place]
        entries.append((expert, torch.tensor([first_column, matrix.out_features, *fields])))
    tensors = map(_concatenated, zip(*(matrix.tensors for matrix in matrices), strict=True))
    bits, group_rows, _ = zip(*formats, strict=True)
    return PackedStack(
        _table(entries, num_experts).to(matrices[0].words.device),
        max(matrix.out_features for matrix in matrices),
        _permutations(packed, num_experts),
        (*tensors, matrices[0].columns, bits, group_rows, matrices[0].scale_bits),
    )


def _formats(matrix: DeviceMatrix) -> list[_SegmentFormat]:
    pairs = [(segment.bits, segment.group_rows) for segment in matrix.segments]
    return [_SegmentFormat(*pair, pairs[:index].count(pair)) for index, pair in enumerate(pairs)]


def _permutations(packed: Sequence[_Packed], num_experts: int) -> Tensor | None:
    if all(each.matrix.permutation is None for each in packed):
        return None
    longest = max(each.matrix.stored_rows for each in packed)
    entries = []
    for expert, _, matrix in packed:
        order = matrix.permutation
        if order is None:
            order = torch.arange(matrix.stored_rows, dtype=torch.int32, device=matrix.words.device)
        entries.append((expert, functional.pad(order, (0, longest - len(order)))))
    return _table(entries, num_experts)


def _table(entries: Sequence[tuple[int, Tensor]], num_experts: int) -> Tensor:
    """[matrices, experts, fields], from each matrix's expert and fields."""
    matrices, like = max(Counter(expert for expert, _ in entries).values()), entries[0][1]
    table, filled = like.new_zeros(matrices, num_experts, len(like)), [0] * num_experts
    for expert, fields in entries:
        table[filled[expert], expert] = fields
        filled[expert] += 1
    return table


def _concatenated(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if present else None
