"""Several packed matrices end to end on the device, so that one launch multiplies by them all.

A table describes each tile of columns. The kernels read a tile's widths and group size there as
they run, so the many forms of an EXL2 model's matrices share one binary.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.layout import (
    TILE_COLUMNS,
    DeviceMatrix,
    scale_bits,
    to_device,
)
from text_generation_server.weights import WIDTHS, CodedScales, PackedWeight


class Field(IntEnum):
    """The entries of a tile's row in the table."""

    FIRST_LINE = 0
    FIRST_GROUP = 1
    GROUP_SHIFT = 2
    FIRST_COLUMN = 3
    """This is counted in the output."""
    COLUMNS = 4
    """How many of the tile's columns are not padding."""
    STEPS = 5
    """From here on, the row has the number of steps of each of `Format.widths`."""


class Format(NamedTuple):
    """All that the kernels must know of a matrix when they are compiled."""

    widths: tuple[int, ...]
    """The kernels have a loop for each, in falling order."""
    scale_bits: int
    has_zeros: bool

    @classmethod
    def of(cls, matrix: PackedWeight) -> "Format":
        own = {group.bits for group in matrix.groups}
        # A GPTQ or AWQ model has one width. An EXL2 model has many mixes, and gets every loop.
        is_mixed = len(own) > 1 or isinstance(matrix.scales, CodedScales)
        widths = sorted(WIDTHS if is_mixed else own, reverse=True)
        return cls(tuple(widths), scale_bits(matrix), matrix.zeros is not None)


class Stack(NamedTuple):
    """The tensors of `DeviceMatrix`es, flat and in 32-bit words, which Triton can prefetch."""

    words: Tensor
    scales: Tensor
    units: Tensor | None
    zeros: Tensor | None
    format: Format

    def arguments(self) -> tuple[object, ...]:
        """The kernels' arguments from `words` to `SCALE_BITS`."""
        return *self[:4], self.format.widths, self.format.scale_bits


def stack(
    matrices: Sequence[PackedWeight], first_columns: Sequence[int], device: torch.device
) -> tuple[Stack, list[Tensor]]:
    """The matrices must have one `Format`. Each gets a table on the host, [tiles, fields]."""
    shared, parts = Format.of(matrices[0]), [to_device(matrix, device) for matrix in matrices]
    tables, line, group = [], 0, 0
    for part, first_column in zip(parts, first_columns, strict=True):
        tables.append(_table(part, shared.widths, line, group, first_column))
        line += part.words.shape[:2].numel()
        group += part.scales.shape[:2].numel()
    units = [part.units for part in parts if part.units is not None]
    zeros = [part.zeros.view(torch.int32) for part in parts if part.zeros is not None]
    return Stack(
        _joined([part.words for part in parts]),
        _joined([part.scales.view(torch.int32) for part in parts]),
        _joined(units) if units else None,
        _joined(zeros) if zeros else None,
        shared,
    ), tables


def _table(
    matrix: DeviceMatrix, widths: Sequence[int], line: int, group: int, column: int
) -> Tensor:
    (tiles, lines, _), groups = matrix.words.shape, matrix.scales.shape[1]
    tile = torch.arange(tiles)
    table = torch.zeros(tiles, Field.STEPS + len(widths), dtype=torch.int32)
    table[:, Field.FIRST_LINE] = line + tile * lines
    table[:, Field.FIRST_GROUP] = group + tile * groups
    table[:, Field.GROUP_SHIFT] = matrix.group_shift
    table[:, Field.FIRST_COLUMN] = column + tile * TILE_COLUMNS
    table[:, Field.COLUMNS] = (matrix.out_features - tile * TILE_COLUMNS).clamp(max=TILE_COLUMNS)
    for steps, bits in matrix.segments:
        table[:, Field.STEPS + widths.index(bits)] = steps
    return table


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = [tensor.flatten() for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)
