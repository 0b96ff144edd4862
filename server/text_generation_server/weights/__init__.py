"""The weight matrices that every checkpoint format is translated into.

Both types are seen as [inputs, outputs]: a row belongs to an input, and a column to an output.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.weights.bits import unpack

BLOCK_ROWS = 32
"""Groups hold whole blocks of this many rows, so that each starts on a word at any width."""

WIDTHS = (2, 3, 4, 5, 6, 8)

_PARTLY_PACKED = "only some are quantized"


class Group(NamedTuple):
    """Consecutive stored rows that share a bit width, and a scale and zero in each column."""

    rows: int
    bits: int

    @property
    def words(self) -> int:
        return self.rows // BLOCK_ROWS * self.bits


class RowCut(NamedTuple):
    """What is left of a matrix's groups in some of its stored rows, and where that lies."""

    groups: tuple[Group, ...]
    touched: slice
    """The groups' indices. One that is cut in two belongs to both sides."""
    words: slice

    @classmethod
    def of(cls, groups: Sequence[Group], start: int, stop: int) -> RowCut:
        stored_rows = sum(group.rows for group in groups)
        if start % BLOCK_ROWS or stop % BLOCK_ROWS or not 0 <= start < stop <= stored_rows:
            raise ValueError(f"rows {start} to {stop} are not whole blocks of this matrix")
        kept, firsts = [], []
        for index, (group, row, word) in enumerate(_placed(groups)):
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
class PackedMatrix:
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
        """float32 [inputs, outputs]. Products of 16-bit scales are exact."""
        scales = self.scales.float()
        parts = []
        for index, (group, _, word) in enumerate(_placed(self.groups)):
            values = unpack(self.words[word : word + group.words], group.bits).float()
            zero = 1 << (group.bits - 1) if self.zeros is None else self.zeros[index]
            parts.append((values - zero) * scales[index])
        stored = torch.cat(parts)
        if self.permutation is None:
            return stored
        dense = stored.new_zeros(self.in_features, self.out_features)
        return dense.index_add_(0, self.permutation, stored)

    def select_columns(self, columns: slice | Tensor) -> PackedMatrix:
        return replace(
            self,
            words=self.words[:, columns],
            scales=self.scales[:, columns],
            zeros=None if self.zeros is None else self.zeros[:, columns],
        )

    def slice_rows(self, start: int, stop: int) -> PackedMatrix:
        """Stored rows `start` to `stop`, whole blocks, as a matrix over the same inputs.

        The products of slices that cover the matrix add up to its product.
        """
        groups, touched, words = RowCut.of(self.groups, start, stop)
        order = torch.arange(self.in_features) if self.permutation is None else self.permutation
        return replace(
            self,
            words=self.words[words].clone(),
            groups=groups,
            scales=self.scales[touched],
            zeros=None if self.zeros is None else self.zeros[touched],
            permutation=order[start:stop],
        )

    def without_permutation(self) -> PackedMatrix:
        """The matrix for an input that is already in the order of `permutation`."""
        return replace(self, permutation=None, in_features=self.stored_rows)

    def shares_input_order(self, other: PackedMatrix) -> bool:
        if self.permutation is None or other.permutation is None:
            return self.permutation is other.permutation
        return torch.equal(self.permutation, other.permutation)

    def misalignment(self, other: Matrix) -> str | None:
        """Why the two cannot be concatenated without changing a stored number, if so."""
        if not isinstance(other, PackedMatrix):
            return _PARTLY_PACKED
        if {group.bits for group in self.groups} != {group.bits for group in other.groups}:
            return "their bit widths differ"
        if self.groups != other.groups:
            return "their row groups differ"
        if not self.shares_input_order(other):
            return "their input orders differ"
        if isinstance(self.scales, CodedScales) != isinstance(other.scales, CodedScales):
            return "their scales are stored differently"
        if (self.zeros is None) != (other.zeros is None):
            return "only some have zero points"
        return None

    def concatenate(self, others: Sequence[Matrix]) -> PackedMatrix:
        """This matrix's columns, followed by those of the others."""
        _require_lined_up(self, others)
        parts = [self, *(other for other in others if isinstance(other, PackedMatrix))]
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


@dataclass(frozen=True, eq=False)
class DenseMatrix:
    """An unquantized matrix: `y = x @ weight.T`."""

    weight: Tensor
    """[outputs, inputs] as in `nn.Linear`, in the type that the checkpoint stores."""

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    def dequantize(self) -> Tensor:
        """float32 [inputs, outputs]."""
        return self.weight.float().T

    def select_columns(self, columns: slice | Tensor) -> DenseMatrix:
        return DenseMatrix(self.weight[columns])

    def misalignment(self, other: Matrix) -> str | None:
        if not isinstance(other, DenseMatrix):
            return _PARTLY_PACKED
        return None if self.weight.dtype == other.weight.dtype else "their types differ"

    def concatenate(self, others: Sequence[Matrix]) -> DenseMatrix:
        """This matrix's columns, followed by those of the others."""
        _require_lined_up(self, others)
        weights = [other.weight for other in others if isinstance(other, DenseMatrix)]
        return DenseMatrix(torch.cat([self.weight, *weights]))


Matrix = PackedMatrix | DenseMatrix


def _placed(groups: Sequence[Group]) -> Iterator[tuple[Group, int, int]]:
    """Each group with its first stored row and its first row of words."""
    row = word = 0
    for group in groups:
        yield group, row, word
        row += group.rows
        word += group.words


def _require_lined_up(first: Matrix, others: Sequence[Matrix]) -> None:
    if any(map(first.misalignment, others)):
        raise ValueError("matrices whose row groups do not line up cannot be concatenated")
