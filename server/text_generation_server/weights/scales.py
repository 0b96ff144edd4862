"""Tables of scales that are themselves quantized. Each stands in for a [rows, columns] tensor."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

TableIndex = slice | tuple[slice, slice | Tensor]


@dataclass(frozen=True, eq=False)
class CodedScales:
    """Scales kept as 4-bit codes: scale = fp16((code + 1)^2 * unit)."""

    codes: Tensor
    """uint8 [groups, columns], from 0 to 15."""
    units: Tensor
    """float16 [groups, columns]. Usually one value per group, expanded without a copy."""

    def __getitem__(self, index: TableIndex) -> CodedScales:
        return CodedScales(self.codes[index], self.units[index])

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def float(self) -> Tensor:
        return ((self.codes.float() + 1).square() * self.units.float()).half().float()


@dataclass(frozen=True, eq=False)
class NestedScales:
    """Two levels of scales, as in GGUF's K-quants and in NVFP4: scale = code * unit, in float32."""

    codes: Tensor
    """int8 or float8_e4m3fn [rows, columns]."""
    units: Tensor
    """float16 or float32 [ceil(rows / span), columns]: the super-blocks' scales."""
    span: int
    """How many rows of `codes` share a row of `units`."""

    def __post_init__(self) -> None:
        rows, columns = self.codes.shape
        if self.codes.dtype not in (torch.int8, torch.float8_e4m3fn):
            raise ValueError("nested scales need int8 or float8_e4m3fn codes")
        if self.units.shape != (-(-rows // self.span), columns):
            raise ValueError("nested scales need a row of units for each span of codes")

    def __getitem__(self, index: TableIndex) -> NestedScales:
        """Rows that start inside a super-block get a shorter span, and repeat their units."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        start, stop, _ = rows.indices(len(self.codes))
        is_one_span = start // self.span == (stop - 1) // self.span
        span = stop - start if is_one_span else math.gcd(start, self.span)
        units = self.units[:, columns][torch.arange(start, stop, span) // self.span]
        return NestedScales(self.codes[rows, columns], units, span)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def float(self) -> Tensor:
        units = self.units.float().repeat_interleave(self.span, dim=0)
        return self.codes.float() * units[: len(self.codes)]


Scales = Tensor | CodedScales | NestedScales


def storage_of(table: Scales | None) -> Hashable:
    """Tables can be concatenated if this is equal. Plain ones widen to a common type."""
    if isinstance(table, NestedScales):
        return table.codes.dtype, table.span
    return "plain" if isinstance(table, Tensor) else type(table).__name__


def concat_scales(tables: Sequence[Scales]) -> Scales:
    """The columns of tables that have the same `storage_of`, side by side."""
    if plain := [table for table in tables if isinstance(table, Tensor)]:
        return torch.cat(plain, dim=1)
    coded = [table for table in tables if not isinstance(table, Tensor)]
    codes = torch.cat([table.codes for table in coded], dim=1)
    units = torch.cat([table.units for table in coded], dim=1)
    if isinstance(coded[0], NestedScales):
        return NestedScales(codes, units, coded[0].span)
    return CodedScales(codes, units)
