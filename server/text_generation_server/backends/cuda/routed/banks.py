"""The pieces of many members on the device, laid out so that one launch serves them all.

A *bank* is their weights end to end, and an int64 table [parts, members, fields] that says where
each lies. A member's n-th piece in a bank is its n-th *part*. A row of zeros stands for no piece.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.matrix.layout import STEP_ROWS, DeviceMatrix, to_device
from text_generation_server.backends.cuda.routed.base import Piece, RoutedWeights
from text_generation_server.weights import BLOCK_ROWS, DenseWeight, PackedWeight

_WIDEST_LOAD = 16


@dataclass(frozen=True, eq=False)
class DenseBank:
    table: Tensor
    """First column and columns; then first weight, first input and inputs, over `multiple`."""
    widest: int
    weights: Tensor
    """Flat: each piece as [columns, inputs]."""
    multiple: int
    """The kernel multiplies by it again, which shows the compiler how wide its loads may be."""


class Kind(NamedTuple):
    """Segments that one loop of the kernel can decode."""

    bits: int
    group_rows: int
    repeat: int
    """How many earlier segments of the same matrix have those two."""


@dataclass(frozen=True, eq=False)
class PackedBank:
    """`DeviceMatrix`es with the same padded columns, and the same types of scales and zeros."""

    table: Tensor
    """First column and columns; then for each kind first block, blocks, first line, first group.

    A line is four words of every column, so a step has one for each bit.
    """
    widest: int
    kinds: tuple[Kind, ...]
    columns: int
    words: Tensor
    scales: Tensor
    scale_bits: int
    units: Tensor | None
    zeros: Tensor | None
    permutations: Tensor | None
    """int32 [parts, members, stored rows], if any piece has one."""


class _Packed(NamedTuple):
    member: int
    first_column: int
    matrix: DeviceMatrix


def to_banks(weights: RoutedWeights, target: Target) -> list[DenseBank | PackedBank]:
    dense: list[tuple[int, Piece, DenseWeight]] = []
    packed: defaultdict[tuple[object, ...], list[_Packed]] = defaultdict(list)
    for member, pieces in enumerate(weights.members):
        for piece in pieces:
            if isinstance(piece.matrix, PackedWeight):
                matrix = to_device(piece.matrix, None, target.device)
                key = (matrix.columns, matrix.scale_bits, matrix.zeros is None)
                packed[key].append(_Packed(member, piece.first_column, matrix))
            else:
                assert isinstance(piece.matrix, DenseWeight)
                dense.append((member, piece, piece.matrix))
    count = len(weights.members)
    banks = [_packed_bank(pieces, count) for pieces in packed.values()]
    return [*banks, _dense_bank(dense, count, target)] if dense else [*banks]


def _dense_bank(
    pieces: Sequence[tuple[int, Piece, DenseWeight]], members: int, target: Target
) -> DenseBank:
    bounds = [end for _, piece, _ in pieces for end in (piece.inputs.start, piece.inputs.stop)]
    multiple = math.gcd(_WIDEST_LOAD, *bounds)
    size = sum(matrix.weight.numel() for _, _, matrix in pieces)
    weights = torch.empty(size, dtype=target.dtype, device=target.device)
    rows, start = [], 0
    for member, piece, matrix in pieces:
        places = [value // multiple for value in (start, piece.first_input, matrix.in_features)]
        rows.append((member, torch.tensor([piece.first_column, matrix.out_features, *places])))
        weights[start : (start := start + matrix.weight.numel())] = matrix.weight.flatten()
    widest = max(matrix.out_features for _, _, matrix in pieces)
    return DenseBank(_by_part(rows, members).to(target.device), widest, weights, multiple)


def _packed_bank(pieces: Sequence[_Packed], members: int) -> PackedBank:
    matrices = [piece.matrix for piece in pieces]
    kinds = tuple(sorted({kind for matrix in matrices for kind in _kinds(matrix)}))
    rows, line, group = [], 0, 0
    for member, first_column, matrix in pieces:
        places, block = dict.fromkeys(kinds, (0, 0, 0, 0)), 0
        for kind, segment in zip(_kinds(matrix), matrix.segments, strict=True):
            places[kind] = (block, segment.rows // BLOCK_ROWS, line, group)
            block += segment.rows // BLOCK_ROWS
            line += segment.steps * segment.bits
            group += segment.steps * STEP_ROWS // segment.group_rows
        fields = [field for place in places.values() for field in place]
        rows.append((member, torch.tensor([first_column, matrix.out_features, *fields])))
    words = torch.cat([matrix.words for matrix in matrices])
    return PackedBank(
        _by_part(rows, members).to(words.device),
        max(matrix.out_features for matrix in matrices),
        kinds,
        matrices[0].columns,
        words,
        torch.cat([matrix.scales for matrix in matrices]),
        matrices[0].scale_bits,
        _joined([matrix.units for matrix in matrices]),
        _joined([matrix.zeros for matrix in matrices]),
        _permutations(pieces, members),
    )


def _kinds(matrix: DeviceMatrix) -> list[Kind]:
    forms = [(segment.bits, segment.group_rows) for segment in matrix.segments]
    return [Kind(*form, forms[:index].count(form)) for index, form in enumerate(forms)]


def _permutations(pieces: Sequence[_Packed], members: int) -> Tensor | None:
    if all(piece.matrix.permutation is None for piece in pieces):
        return None
    longest = max(piece.matrix.stored_rows for piece in pieces)
    rows = []
    for member, _, matrix in pieces:
        order = matrix.permutation
        if order is None:
            order = torch.arange(matrix.stored_rows, dtype=torch.int32, device=matrix.words.device)
        rows.append((member, functional.pad(order, (0, longest - len(order)))))
    return _by_part(rows, members)


def _by_part(rows: Sequence[tuple[int, Tensor]], members: int) -> Tensor:
    """[parts, members, width], from each piece's member and row."""
    parts, like = max(Counter(member for member, _ in rows).values()), rows[0][1]
    table, filled = like.new_zeros(parts, members, len(like)), [0] * members
    for member, row in rows:
        table[filled[member], member] = row
        filled[member] += 1
    return table


def _joined(tables: Sequence[Tensor | None]) -> Tensor | None:
    present = [table for table in tables if table is not None]
    return torch.cat(present) if present else None
