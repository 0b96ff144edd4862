"""Several packed matrices end to end on the device, so that one launch multiplies by them all.

A table describes each tile of columns. The kernels read a tile's widths and group size there as
they run, so the many forms of an EXL2 model's matrices share one binary.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.format import Format
from text_generation_server.backends.cuda.gemm.layout import TILE_COLUMNS, DeviceMatrix, to_device
from text_generation_server.backends.cuda.gemm.tables import Tables
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import PackedWeight


class Field(IntEnum):
    """The entries of a tile's row in the table."""

    FIRST_LINE = 0
    FIRST_GROUP = 1
    FIRST_UNIT = 2
    INDEX = 3
    """The tile's place in the stack, which is its row of the factors."""
    GROUP_SHIFT = 4
    UNIT_SHIFT = 5
    FIRST_COLUMN = 6
    """This is counted in the output."""
    COLUMNS = 7
    """How many of the tile's columns are not padding."""
    STEPS = 8
    """From here on, the row has the number of steps of each of `Format.widths`."""


class Stack(NamedTuple):
    """The tensors of `DeviceMatrix`es, flat and in 32-bit words, which Triton can prefetch."""

    words: Tensor
    tables: Tables
    format: Format

    def arguments(self) -> tuple[object, ...]:
        """The kernels' arguments from `words` to `FORMAT`."""
        return self.words, *self.tables, self.format


def stack(
    matrices: Sequence[PackedWeight], first_columns: Sequence[int], target: Target
) -> tuple[Stack, list[Tensor]]:
    """The matrices must have one `Format`. Each gets a table on the host, [tiles, fields]."""
    parts = [to_device(matrix, target) for matrix in matrices]
    sizes = torch.cat([_tile_sizes(part) for part in parts])
    firsts = torch.split(sizes.cumsum(0) - sizes, [len(part.words) for part in parts])
    tables = list(map(_table, parts, firsts, first_columns))
    alike = zip(*(part.tables for part in parts), strict=True)
    joined = Tables(*(None if same[0] is None else _joined(same) for same in alike))
    return Stack(_joined([part.words for part in parts]), joined, parts[0].format), tables


def _tile_sizes(matrix: DeviceMatrix) -> Tensor:
    """[tiles, 4]: how far each tile advances the fields from `FIRST_LINE` to `INDEX`."""
    scales, units, zeros, _ = matrix.tables
    tensors = (matrix.words, zeros if scales is None else scales, units)
    rows = [0 if tensor is None else tensor.shape[1] for tensor in tensors]
    return torch.tensor([*rows, 1]).expand(len(matrix.words), -1)


def _table(matrix: DeviceMatrix, firsts: Tensor, column: int) -> Tensor:
    tile, widths = torch.arange(len(firsts)), matrix.format.widths
    table = torch.zeros(len(tile), Field.STEPS + len(widths), dtype=torch.int32)
    table[:, Field.FIRST_LINE : Field.INDEX + 1] = firsts
    table[:, Field.GROUP_SHIFT] = matrix.group_shift
    table[:, Field.UNIT_SHIFT] = matrix.unit_shift
    table[:, Field.FIRST_COLUMN] = column + tile * TILE_COLUMNS
    table[:, Field.COLUMNS] = (matrix.out_features - tile * TILE_COLUMNS).clamp(max=TILE_COLUMNS)
    for steps, bits in matrix.segments:
        table[:, Field.STEPS + widths.index(bits)] = steps
    return table


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor is not copied, so a tied head shares its memory with the embedding table."""
    flat = [tensor.flatten().view(torch.int32) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)
