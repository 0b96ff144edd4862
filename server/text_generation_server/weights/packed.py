"""Weights as groups of small integer codes, with a scale and a zero point for each column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from text_generation_server.weights.base import (
    DIFFERENT_ENCODINGS,
    Weight,
    concat_refusal,
    shares_permutation,
)
from text_generation_server.weights.bits import unpack

BLOCK_ROWS = 32
"""Groups hold whole blocks of this many rows, so that each starts on a word at any width."""

WIDTHS = (2, 3, 4, 5, 6, 8)


class Group(NamedTuple):
    """Consecutive stored rows that share a bit width, and a scale and zero in each column."""

    rows: int
    bits: int

    @property
    def words(self) -> int:
        return self.rows // BLOCK_ROWS * self.bits


class RowSlice(NamedTuple):
    """The groups that a range of stored rows covers, and their positions in the whole matrix."""

    groups: tuple[Group, ...]
    touched: slice
    """The groups' indices. A group that straddles a boundary belongs to both slices."""
    words: slice

    @classmethod
    def of(cls, groups: Sequence[Group], start: int, stop: int) -> RowSlice:
        stored_rows = sum(group.rows for group in groups)
        if start % BLOCK_ROWS or stop % BLOCK_ROWS or not 0 <= start < stop <= stored_rows:
            raise ValueError(f"rows {start} to {stop} are not whole blocks of this matrix")
        kept, firsts = [], []
        for index, (group, row, word) in enumerate(_with_offsets(groups)):
            skipped = Group(max(start - row, 0), group.bits)
            if (rows := min(stop - row, group.rows) - skipped.rows) > 0:
                kept.append(Group(rows, group.bits))
                firsts.append((index, word + skipped.words))
        (index, word), words = firsts[0], sum(group.words for group in kept)
        return cls(tuple(kept), slice(index, index + len(kept)), slice(word, word + words))


@dataclass(frozen=True, eq=False)
class CodedScales:
    """Scales kept as 4-bit codes: scale = fp16((code + 1)^2 * unit)."""

    codes: Tensor
    """uint8 [groups, columns], from 0 to 15."""
    units: Tensor
    """float16 [groups, columns]. Usually one value per group, expanded without a copy."""

    def __getitem__(self, index: slice | tuple[slice, slice | Tensor]) -> CodedScales:
        return CodedScales(self.codes[index], self.units[index])

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def float(self) -> Tensor:
        return ((self.codes.float() + 1).square() * self.units.float()).half().float()


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A quantized matrix: `y = x[:, permutation] @ ((values - zeros) * scales)`."""

    words: Tensor
    """int32 [packed rows, columns]: each group's values in turn, packed as in `bits.py`."""
    groups: tuple[Group, ...]
    scales: Tensor | CodedScales
    """[groups, columns], in the floating-point type that the checkpoint stores."""
    zeros: Tensor | None
    """uint8 [groups, columns]. None means 2^(bits - 1) throughout."""
    permutation: Tensor | None
    """int64 [stored rows]: the input that each stored row multiplies. None means in order.

    A group that is not whole blocks is padded with rows whose values equal the zero point. Those
    repeat one of the group's inputs, so there can be more stored rows than inputs.
    """
    in_features: int

    encoding: ClassVar[str] = "packed"
    row_alignment: ClassVar[int] = BLOCK_ROWS

    def __post_init__(self) -> None:
        if any(g.bits not in WIDTHS or g.rows <= 0 or g.rows % BLOCK_ROWS for g in self.groups):
            raise ValueError(f"groups must be whole blocks with a width in {WIDTHS}")
        if len(self.words) != sum(group.words for group in self.groups):
            raise ValueError("the groups do not cover the packed rows")
        for table in (self.scales, self.zeros):
            if table is not None and table.shape != (len(self.groups), self.out_features):
                raise ValueError("scales and zeros must be [groups, columns]")
        inputs = self.in_features if self.permutation is None else len(self.permutation)
        if inputs != self.stored_rows:
            raise ValueError("the groups do not cover the inputs")

    @property
    def out_features(self) -> int:
        return self.words.shape[1]

    @property
    def stored_rows(self) -> int:
        return sum(group.rows for group in self.groups)

    def dequantize(self) -> Tensor:
        """The result is exact where the scales have 16 bits."""
        scales = self.scales.float()
        parts = []
        for index, (group, _, word) in enumerate(_with_offsets(self.groups)):
            values = unpack(self.words[word : word + group.words], group.bits).float()
            zero = 1 << (group.bits - 1) if self.zeros is None else self.zeros[index]
            parts.append((values - zero) * scales[index])
        stored = torch.cat(parts)
        if self.permutation is None:
            return stored
        dense = stored.new_zeros(self.in_features, self.out_features)
        return dense.index_add_(0, self.permutation, stored)

    def select_columns(self, columns: slice | Tensor) -> PackedWeight:
        return replace(
            self,
            words=self.words[:, columns],
            scales=self.scales[:, columns],
            zeros=None if self.zeros is None else self.zeros[:, columns],
        )

    def slice_rows(self, start: int, stop: int) -> PackedWeight:
        """Stored rows `start` to `stop`, whole blocks, as a matrix over the same inputs.

        The products of slices that cover the matrix add up to its product.
        """
        groups, touched, words = RowSlice.of(self.groups, start, stop)
        order = torch.arange(self.in_features) if self.permutation is None else self.permutation
        return replace(
            self,
            words=self.words[words].clone(),
            groups=groups,
            scales=self.scales[touched],
            zeros=None if self.zeros is None else self.zeros[touched],
            permutation=order[start:stop],
        )

    def with_permutation(self, permutation: Tensor, in_features: int) -> PackedWeight:
        return replace(self, permutation=permutation, in_features=in_features)

    def without_permutation(self) -> PackedWeight:
        """The matrix for an input that is already in the order of `permutation`."""
        return replace(self, permutation=None, in_features=self.stored_rows)

    def concat_refusal(self, other: Weight) -> str | None:
        if not isinstance(other, PackedWeight):
            return DIFFERENT_ENCODINGS
        if {group.bits for group in self.groups} != {group.bits for group in other.groups}:
            return "their bit widths differ"
        if self.groups != other.groups:
            return "their row groups differ"
        if not shares_permutation(self, other):
            return "their input orders differ"
        if isinstance(self.scales, CodedScales) != isinstance(other.scales, CodedScales):
            return "their scales are stored differently"
        if (self.zeros is None) != (other.zeros is None):
            return "only some have zero points"
        return None

    def concat(self, others: Sequence[PackedWeight]) -> PackedWeight:
        parts = [self, *others]
        if refusal := concat_refusal(parts):
            raise ValueError(f"the weights cannot be concatenated: {refusal}")
        plain = [part.scales for part in parts if isinstance(part.scales, Tensor)]
        coded = [part.scales for part in parts if isinstance(part.scales, CodedScales)]
        zeros = [part.zeros for part in parts if part.zeros is not None]
        scales: Tensor | CodedScales
        if coded:
            codes, units = [part.codes for part in coded], [part.units for part in coded]
            scales = CodedScales(torch.cat(codes, dim=1), torch.cat(units, dim=1))
        else:
            scales = torch.cat(plain, dim=1)
        return replace(
            self,
            words=torch.cat([part.words for part in parts], dim=1),
            scales=scales,
            zeros=torch.cat(zeros, dim=1) if zeros else None,
        )


def _with_offsets(groups: Sequence[Group]) -> Iterator[tuple[Group, int, int]]:
    """Each group with its first stored row and its first row of words."""
    row = word = 0
    for group in groups:
        yield group, row, word
        row += group.rows
        word += group.words
