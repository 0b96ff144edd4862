"""A packed matrix on the device, in the order in which a program's threads consume it.

A matrix is cut into *tiles* of 128 columns, and a tile into *steps* of 128 rows, both padded. Each
of a program's 128 threads takes one block of 32 rows in four columns of a step. All its weights in
a column then share one scale, or two, so the size of the groups does not change the code.

A step has one width, and the widths never rise from one step to the next. A narrower block is
widened to fit, which in an EXL2 matrix happens only in a step where the width changes.

The values are stored as one or two *planes* of 1, 2, 4 or 8 bits (3 = 2 + 1, 5 = 4 + 1, 6 = 4 + 2),
so that nothing straddles a word and no bit is wasted. A plane of b bits has b *lines* in a step,
and a line has one word for each block and column, as [32 runs of columns, 4 blocks, 4 columns]. So
a thread reads 16 bytes of each line, and a tile's steps are one contiguous range of memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.cuda.gemm.format import Format
from text_generation_server.backends.cuda.gemm.tables import (
    RowMap,
    Tables,
    build_tables,
    pair_columns,
    row_maps,
)
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import BLOCK_ROWS, Group, PackedWeight
from text_generation_server.weights.bits import unpack

TILE_COLUMNS = 128
STEP_ROWS = 128
STEP_BLOCKS = STEP_ROWS // BLOCK_ROWS
THREAD_COLUMNS = 4
LINE_WORDS = STEP_BLOCKS * TILE_COLUMNS
THREADS = LINE_WORDS // THREAD_COLUMNS
CHUNK_VALUES = 1 << 24
"""How many values torch holds unpacked at a time."""


class Segment(NamedTuple):
    """Consecutive steps of one width."""

    steps: int
    bits: int

    @property
    def lines(self) -> int:
        return self.steps * self.bits

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Each plane's width, and the lowest bit of a value that it holds."""
        low = 1 << (self.bits.bit_length() - 1)
        return [(low, 0)] if low == self.bits else [(low, 0), (self.bits - low, low)]


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """Block b uses row `b >> group_shift` of the scales, and `b >> unit_shift` of the units."""

    format: Format
    segments: tuple[Segment, ...]
    group_shift: int
    unit_shift: int
    out_features: int
    words: Tensor
    """int32 [tiles, lines, LINE_WORDS]."""
    tables: Tables
    """Each is [tiles, rows, entries, 128]."""


def padded_rows(matrix: PackedWeight) -> int:
    return matrix.stored_rows + -matrix.stored_rows % STEP_ROWS


def tile_chunks(tiles: int, rows: int, most_values: int) -> Iterator[slice]:
    """Splits the tiles evenly into chunks of at most `most_values`, or else of one tile."""
    chunks = math.ceil(tiles / max(most_values // (rows * TILE_COLUMNS), 1))
    size = math.ceil(tiles / chunks)
    return (slice(start, min(start + size, tiles)) for start in range(0, tiles, size))


def columns_of(tiles: slice) -> slice:
    return slice(tiles.start * TILE_COLUMNS, tiles.stop * TILE_COLUMNS)


def input_order(matrix: PackedWeight) -> Tensor:
    """int32 [padded rows]: the input that each row multiplies, or -1 in the padding.

    Within a step, the four blocks take turns of two rows. Tensor cores deal a step's rows to their
    threads in such turns, so in this order each thread gets the rows of its own block.
    """
    order = torch.arange(matrix.in_features) if matrix.permutation is None else matrix.permutation
    padded = functional.pad(order.int(), (0, -len(order) % STEP_ROWS), value=-1)
    return padded.view(-1, STEP_BLOCKS, BLOCK_ROWS // 2, 2).transpose(1, 2).flatten()


def segments_of(groups: Sequence[Group]) -> tuple[Segment, ...]:
    blocks = [group.bits for group in groups for _ in range(group.rows // BLOCK_ROWS)]
    widest_from = list(accumulate(reversed(blocks), max))[::-1]
    steps = groupby(widest_from[::STEP_BLOCKS])
    return tuple(Segment(len(list(run)), bits) for bits, run in steps)


def to_device(matrix: PackedWeight, target: Target) -> DeviceMatrix:
    """Only packed data crosses the bus. The device does the repacking."""
    if matrix in target.embedding_tables:
        return cast(DeviceMatrix, target.embedding_tables[matrix])
    form, device, segments = Format.of(matrix), target.device, segments_of(matrix.groups)
    groups, units = row_maps(matrix, padded_rows(matrix) // BLOCK_ROWS)

    def tiled(table: Tensor | None, rows: RowMap | None) -> Tensor | None:
        if table is None:
            return None
        table = table if rows is None else table[rows.sources.to(device)]
        return _as_tiles(table).permute(2, 0, 1, 3).contiguous()

    tables = Tables(*map(tiled, build_tables(matrix, device), (groups, units, groups, None)))
    tables = pair_columns(tables) if form.scales == "coded" else tables
    words, columns = _repack(matrix, segments, device), matrix.out_features
    return DeviceMatrix(form, segments, groups.shift, units.shift, columns, words, tables)


def field_shifts(bits: int, form: Format, device: torch.device) -> Tensor:
    """int32 [32 / bits]: where a plane's word holds its rows, which are consecutive.

    Neighbouring rows lie 16 bits apart, so that one mask extracts the pair that a register of a
    tensor core's operand holds. The next pair is a nibble higher, where another mask finds it
    without a shift. Narrower fields fill the nibbles, and then the next byte follows.

    Codes that index a table instead take the nibbles in turn, since a byte permute reads its four
    indices from neighbouring nibbles.
    """

    def offsets(stop: int, step: int) -> Tensor:
        return torch.arange(0, stop, step, dtype=torch.int32, device=device)

    if form.decoder.table:
        axes = [offsets(4, bits), offsets(32, 4)]
    else:
        axes = [offsets(16, 8), offsets(4, bits), offsets(8, max(bits, 4)), offsets(32, 16)]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")).sum(0, dtype=torch.int32).flatten()


def _repack(matrix: PackedWeight, segments: Sequence[Segment], device: torch.device) -> Tensor:
    tiles, lines = math.ceil(matrix.out_features / TILE_COLUMNS), sum(it.lines for it in segments)
    words = torch.empty(tiles, lines, LINE_WORDS, dtype=torch.int32, device=device)
    offsets = _widening_offsets(matrix, segments).to(device)
    for chunk in tile_chunks(tiles, padded_rows(matrix), CHUNK_VALUES):
        values = _unpacked(matrix, columns_of(chunk), device) + offsets[:, None]
        values = _as_tiles(functional.pad(values, (0, 0, 0, -len(values) % STEP_ROWS)))
        parts = torch.split(values, [segment.steps * STEP_ROWS for segment in segments])
        places = torch.split(words[chunk], [segment.lines for segment in segments], dim=1)
        for segment, part, place in zip(segments, parts, places, strict=True):
            planes = [_plane(part, *plane, Format.of(matrix)) for plane in segment.planes]
            place.copy_(torch.cat(planes, dim=2).flatten(1, 2))
    return words


def _unpacked(matrix: PackedWeight, columns: slice, device: torch.device) -> Tensor:
    """uint8 [stored rows, columns]."""
    runs = groupby(matrix.groups, key=lambda group: group.bits)
    sizes = [(bits, sum(group.words for group in run)) for bits, run in runs]
    parts = torch.split(matrix.words[:, columns].to(device), [words for _, words in sizes])
    return torch.cat([unpack(part, bits) for part, (bits, _) in zip(parts, sizes, strict=True)])


def _widening_offsets(matrix: PackedWeight, segments: Sequence[Segment]) -> Tensor:
    """uint8 [stored rows]: how far widening moves a row's zero point, where that is implied."""
    if matrix.zeros is not None or matrix.offsets is not None:
        return torch.zeros(matrix.stored_rows, dtype=torch.uint8)

    def middles(runs: Sequence[tuple[int, int]]) -> Tensor:
        rows, bits = torch.tensor(runs).T
        return torch.pow(2, bits - 1).repeat_interleave(rows)[: matrix.stored_rows]

    widened = middles([(steps * STEP_ROWS, bits) for steps, bits in segments])
    return (widened - middles(matrix.groups)).byte()


def _plane(values: Tensor, bits: int, lowest_bit: int, form: Format) -> Tensor:
    """uint8 [rows, tiles, 128] to int32 [tiles, steps, bits, LINE_WORDS]."""
    fields = (values >> lowest_bit & (1 << bits) - 1).int()
    fields = torch.unflatten(fields, 0, (-1, STEP_BLOCKS, bits, BLOCK_ROWS // bits))
    shifts = field_shifts(bits, form, values.device)
    words = (fields << shifts[:, None, None]).sum(3, dtype=torch.int32)
    return torch.unflatten(words, 4, (-1, THREAD_COLUMNS)).permute(3, 0, 2, 4, 1, 5).flatten(3)


def _as_tiles(table: Tensor) -> Tensor:
    """[..., columns] to [..., tiles, 128]."""
    padded = functional.pad(table, (0, -table.shape[-1] % TILE_COLUMNS))
    return torch.unflatten(padded, -1, (-1, TILE_COLUMNS))
