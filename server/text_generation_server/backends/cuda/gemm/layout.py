"""A packed matrix on the device, in the order in which tensor cores consume it.

Rows are cut into *segments* of one width, and each is padded to whole *steps* of 128 rows. A step
stores its values as one or two *planes* of 1, 2, 4 or 8 bits (3 = 2 + 1, 5 = 4 + 1, 6 = 4 + 2), so
that nothing straddles a word and no bit is wasted.

A plane of b bits has 4b words for each column. Rows 2p and 2p + 1 lie in the low and the high half
of word `p % 4b`, each shifted by `p // 4b * b`. One shift and one mask therefore extract two
neighbouring rows at once, which is what one register of a tensor core's operand holds. The words
are stored as [b, columns, 4]: a warp reads four words of eight columns together, and so finds them
in different stacks of shared memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.weights import CodedScales, Group, PackedWeight
from text_generation_server.weights.bits import WORD_BITS, unpack

STEP_ROWS = 128
COLUMN_MULTIPLE = 128
"""Columns are padded to this, so that no load of weights needs a mask."""
UNIT_COLUMNS = 32
"""Coded scales keep one unit for this many columns."""
CHUNK_VALUES = 1 << 24
"""How many values torch holds unpacked at a time."""


class Segment(NamedTuple):
    """Consecutive rows of one width, with a row of scales and zeros for every `group_rows`."""

    rows: int
    bits: int
    group_rows: int

    @property
    def steps(self) -> int:
        return -(-self.rows // STEP_ROWS)

    @property
    def step_words(self) -> int:
        """The words that one column has in a step."""
        return STEP_ROWS * self.bits // WORD_BITS

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Each plane's width, and the lowest bit of a value that it holds."""
        low = 1 << (self.bits.bit_length() - 1)
        return [(low, 0)] if low == self.bits else [(low, 0), (self.bits - low, low)]


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """The tables have a row for each group of each step, padding included."""

    segments: tuple[Segment, ...]
    out_features: int
    words: Tensor
    """int32, flat: the steps in turn."""
    scales: Tensor
    """[groups, columns] of float16 or float32; with `units`, uint8 that hold two codes each."""
    units: Tensor | None
    """float32 [groups, columns / UNIT_COLUMNS], each a float16 value."""
    zeros: Tensor | None
    """uint8 [groups, columns]."""
    permutation: Tensor | None
    """int32 [stored rows]."""
    bias: Tensor | None
    """float32 [outputs]."""

    @property
    def columns(self) -> int:
        return padded_columns(self.out_features)

    @property
    def scale_bits(self) -> int:
        return 8 * self.scales.itemsize if self.units is None else 4

    @property
    def stored_rows(self) -> int:
        return sum(segment.rows for segment in self.segments)

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """`words`, `scales`, `units` and `zeros` as Triton's kernels load them: in 32-bit words."""
        zeros = None if self.zeros is None else self.zeros.view(torch.int32)
        return self.words, self.scales.view(torch.int32), self.units, zeros

    def column_chunks(self, most_values: int) -> Iterator[slice]:
        """Splits the padded columns evenly into chunks of at most `most_values`, if possible."""
        runs = self.columns // COLUMN_MULTIPLE
        chunks = math.ceil(runs / max(most_values // (self.stored_rows * COLUMN_MULTIPLE), 1))
        width = math.ceil(runs / chunks) * COLUMN_MULTIPLE
        for start in range(0, self.columns, width):
            yield slice(start, min(start + width, self.columns))


def padded_columns(out_features: int) -> int:
    return out_features + -out_features % COLUMN_MULTIPLE


def segments_of(groups: Sequence[Group]) -> tuple[Segment, ...]:
    """Where groups are uneven or longer than a step, their scales will be repeated."""
    segments = []
    for bits, run in groupby(groups, key=lambda group: group.bits):
        rows = [group.rows for group in run]
        segments.append(Segment(sum(rows), bits, math.gcd(STEP_ROWS, *rows[:-1])))
    return tuple(segments)


def to_device(matrix: PackedWeight, bias: Tensor | None, device: torch.device) -> DeviceMatrix:
    """Only packed data crosses the bus. The device does the repacking."""
    segments = segments_of(matrix.groups)
    sources = _source_groups(matrix.groups, segments).to(device)

    def table(values: Tensor) -> Tensor:
        return _pad_columns(values.to(device)[sources])

    scales, units = matrix.scales, None
    if isinstance(scales, CodedScales) and _units_are_shared(scales.units):
        codes = table(scales.codes)
        units = table(scales.units)[:, ::UNIT_COLUMNS].float().contiguous()
        scales = codes[:, 0::2] | codes[:, 1::2] << 4
    else:
        scales = table(_narrowest(scales.float()))
    return DeviceMatrix(
        segments,
        matrix.out_features,
        _repack(matrix.words, segments, device),
        scales,
        units,
        None if matrix.zeros is None else table(matrix.zeros),
        None if matrix.permutation is None else matrix.permutation.to(device, torch.int32),
        None if bias is None else bias.to(device, torch.float32).contiguous(),
    )


def field_shifts(bits: int, device: torch.device) -> Tensor:
    """int32 [fields, 1, 2]: where in a plane's word the values lie."""
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=device)
    return shifts.view(2, 1, -1).permute(2, 1, 0)


def _repack(source: Tensor, segments: Sequence[Segment], device: torch.device) -> Tensor:
    columns = padded_columns(source.shape[1])
    sizes = [segment.steps * segment.step_words * columns for segment in segments]
    words = torch.empty(sum(sizes), dtype=torch.int32, device=device)
    sources = torch.split(source, [it.rows * it.bits // WORD_BITS for it in segments])
    chunk_steps = max(CHUNK_VALUES // (STEP_ROWS * columns), 1)
    for segment, packed, repacked in zip(segments, sources, torch.split(words, sizes), strict=True):
        chunks = torch.split(packed, chunk_steps * segment.step_words)
        places = torch.split(repacked.view(segment.steps, -1), chunk_steps)
        for chunk, place in zip(chunks, places, strict=True):
            values = unpack(chunk.to(device), segment.bits)
            padding = (0, columns - values.shape[1], 0, -len(values) % STEP_ROWS)
            steps = functional.pad(values, padding).view(-1, STEP_ROWS, columns)
            torch.cat([_plane(steps, *plane) for plane in segment.planes], dim=1, out=place)
    return words


def _plane(steps: Tensor, bits: int, lowest_bit: int) -> Tensor:
    """uint8 [steps, rows, columns] to int32 [steps, bits * columns * 4]."""
    fields = torch.unflatten(steps >> lowest_bit & (1 << bits) - 1, 1, (-1, 4 * bits, 2))
    placed = fields.int() << field_shifts(bits, steps.device)[..., None]
    words = placed.sum(dim=(1, 3), dtype=torch.int32)
    return torch.unflatten(words, 1, (bits, 4)).mT.flatten(1)


def _source_groups(groups: Sequence[Group], segments: Sequence[Segment]) -> Tensor:
    """The group that each row of the tables copies. Padding copies its segment's last."""
    first_rows, start = [], 0
    for segment in segments:
        rows = torch.arange(0, segment.steps * STEP_ROWS, segment.group_rows)
        first_rows.append(start + rows.clamp(max=segment.rows - 1))
        start += segment.rows
    ends = torch.tensor([group.rows for group in groups]).cumsum(dim=0)
    return torch.searchsorted(ends, torch.cat(first_rows), right=True)


def _units_are_shared(units: Tensor) -> bool:
    if units.stride(1) == 0:
        return True
    shared = units[:, ::UNIT_COLUMNS].repeat_interleave(UNIT_COLUMNS, dim=1)
    return torch.equal(units, shared[:, : units.shape[1]])


def _narrowest(scales: Tensor) -> Tensor:
    """float16 if that changes no value."""
    narrow = scales.half()
    return narrow if torch.equal(narrow.float(), scales) else scales


def _pad_columns(table: Tensor) -> Tensor:
    return functional.pad(table, (0, -table.shape[1] % COLUMN_MULTIPLE)).contiguous()
