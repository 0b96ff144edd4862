"""Weights as groups of small codes, with a scale for each group in each column."""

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
from text_generation_server.weights.codebooks import E4M3
from text_generation_server.weights.scales import CodedScales, Scales, concat_scales, storage_of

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
        for index, (group, row, word) in enumerate(_with_starts(groups)):
            skipped = Group(max(start - row, 0), group.bits)
            if (rows := min(stop - row, group.rows) - skipped.rows) > 0:
                kept.append(Group(rows, group.bits))
                firsts.append((index, word + skipped.words))
        (index, word), words = firsts[0], sum(group.words for group in kept)
        return cls(tuple(kept), slice(index, index + len(kept)), slice(word, word + words))


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A quantized matrix: `y = x[:, permutation] @ w`, where a weight is one of

    (code - zero) * scale    EXL2, GPTQ, AWQ, W8A8, and GGUF's Q4_0 and Q6_K
    code * scale + offset    GGUF's Q4_1 and Q4_K
    codebook[code] * scale   FP8, FP4, NF4, and GGUF's I-quants
    """

    words: Tensor
    """int32 [packed rows, columns]: each group's codes in turn, packed as in `bits.py`."""
    groups: tuple[Group, ...]
    scales: Scales
    """[groups, columns], in the floating-point type that the checkpoint stores.

    If every group is one block, there may be two rows for each: a scale for every 16 stored rows.
    """
    zeros: Tensor | None
    """uint8 [groups, columns]. None means 2^(bits - 1), unless there are offsets or a codebook."""
    permutation: Tensor | None
    """int64 [stored rows]: the input that each stored row multiplies. None means in order.

    A group that is not whole blocks is padded with rows whose values equal the zero point. Those
    repeat one of the group's inputs, so there can be more stored rows than inputs.
    """
    in_features: int
    offsets: Scales | None = None
    """Shaped and stored as `scales` is."""
    codebook: Tensor | None = None
    """float32 [2^bits]: the value of each code. It has at most 16, or else is `E4M3` itself."""

    encoding: ClassVar[str] = "packed"
    row_alignment: ClassVar[int] = BLOCK_ROWS

    def __post_init__(self) -> None:
        if any(g.bits not in WIDTHS or g.rows <= 0 or g.rows % BLOCK_ROWS for g in self.groups):
            raise ValueError(f"groups must be whole blocks with a width in {WIDTHS}")
        if len(self.words) != sum(group.words for group in self.groups):
            raise ValueError("the groups do not cover the packed rows")
        self._check_tables()
        inputs = self.in_features if self.permutation is None else len(self.permutation)
        if inputs != self.stored_rows:
            raise ValueError("the groups do not cover the inputs")

    @property
    def out_features(self) -> int:
        return self.words.shape[1]

    @property
    def stored_rows(self) -> int:
        return sum(group.rows for group in self.groups)

    @property
    def scales_per_group(self) -> int:
        return self.scales.shape[0] // len(self.groups)

    @property
    def is_fp8(self) -> bool:
        return self.codebook is E4M3

    def dequantize(self) -> Tensor:
        """Products and sums are rounded to float32, as in the formats' own libraries."""
        shape = (len(self.groups), self.scales_per_group, 1, self.out_features)
        scales = self.scales.float().reshape(shape)
        offsets = None if self.offsets is None else self.offsets.float().reshape(shape)
        parts = []
        for index, (group, _, word) in enumerate(_with_starts(self.groups)):
            values = self._values(unpack(self.words[word : word + group.words], group.bits), index)
            weights = values.reshape(shape[1], -1, self.out_features) * scales[index]
            parts.append((weights if offsets is None else weights + offsets[index]).flatten(0, 1))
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
            offsets=None if self.offsets is None else self.offsets[:, columns],
        )

    def slice_rows(self, start: int, stop: int) -> PackedWeight:
        """Stored rows `start` to `stop`, whole blocks, as a matrix over the same inputs.

        The products of slices that cover the matrix add up to its product.
        """
        groups, touched, words = RowSlice.of(self.groups, start, stop)
        entries = slice(touched.start * self.scales_per_group, touched.stop * self.scales_per_group)
        order = torch.arange(self.in_features) if self.permutation is None else self.permutation
        return replace(
            self,
            words=self.words[words].clone(),
            groups=groups,
            scales=self.scales[entries],
            zeros=None if self.zeros is None else self.zeros[entries],
            offsets=None if self.offsets is None else self.offsets[entries],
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
        if self.groups != other.groups or self.scales_per_group != other.scales_per_group:
            return "their row groups differ"
        if not shares_permutation(self, other):
            return "their input orders differ"
        if storage_of(self.scales) != storage_of(other.scales):
            return "their scales are stored differently"
        if (self.zeros is None) != (other.zeros is None):
            return "only some have zero points"
        if (self.offsets is None) != (other.offsets is None):
            return "only some have offsets"
        if not _same_codebook(self.codebook, other.codebook):
            return "their codebooks differ"
        return None

    def concat(self, others: Sequence[PackedWeight]) -> PackedWeight:
        parts = [self, *others]
        if refusal := concat_refusal(parts):
            raise ValueError(f"the weights cannot be concatenated: {refusal}")
        zeros = [part.zeros for part in parts if part.zeros is not None]
        offsets = [part.offsets for part in parts if part.offsets is not None]
        return replace(
            self,
            words=torch.cat([part.words for part in parts], dim=1),
            scales=concat_scales([part.scales for part in parts]),
            zeros=torch.cat(zeros, dim=1) if zeros else None,
            offsets=concat_scales(offsets) if offsets else None,
        )

    def _check_tables(self) -> None:
        is_halved = self.scales_per_group == 2 and self.stored_rows == BLOCK_ROWS * len(self.groups)
        shape = (len(self.groups) * (2 if is_halved else 1), self.out_features)
        tables = (self.scales, self.zeros, self.offsets)
        if any(table is not None and table.shape != shape for table in tables):
            raise ValueError("scales and zeros must be [groups, columns], or one for each 16 rows")
        if sum(each is not None for each in (self.zeros, self.offsets, self.codebook)) > 1:
            raise ValueError("zero points, offsets and a codebook exclude each other")
        if is_halved and (self.zeros is not None or isinstance(self.scales, CodedScales)):
            raise ValueError("zero points and coded scales need whole blocks")
        if self.offsets is not None and storage_of(self.offsets) != storage_of(self.scales):
            raise ValueError("offsets must be stored as the scales are")
        if self.offsets is not None and any(group.bits == 8 for group in self.groups):
            raise ValueError("offsets need codes of fewer than 8 bits")
        if self.codebook is not None:
            if any(len(self.codebook) != 1 << group.bits for group in self.groups):
                raise ValueError("a codebook needs one value for each code")
            if len(self.codebook) > 16 and not self.is_fp8:
                raise ValueError("a codebook has at most 16 values, unless it is E4M3")

    def _values(self, codes: Tensor, group: int) -> Tensor:
        """float32: what the codes of one group stand for, before they are scaled."""
        if self.codebook is not None:
            return self.codebook.to(codes.device)[codes.int()]
        if self.offsets is not None:
            return codes.float()
        zero = 1 << (self.groups[group].bits - 1) if self.zeros is None else self.zeros[group]
        return codes.float() - zero


def uniform_groups(rows: int, group_size: int, bits: int) -> tuple[Group, ...]:
    """The groups of `rows` rows that have a scale for each `group_size`. The last may be short."""
    size = max(group_size, BLOCK_ROWS)
    return tuple(Group(min(size, rows - start), bits) for start in range(0, rows, size))


def _same_codebook(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and first.equal(second))


def _with_starts(groups: Sequence[Group]) -> Iterator[tuple[Group, int, int]]:
    """Each group with its first stored row and its first row of words."""
    row = word = 0
    for group in groups:
        yield group, row, word
        row += group.rows
        word += group.words
