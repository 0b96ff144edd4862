"""The scales, offsets and zero points of a packed matrix on the device.

Tensor cores multiply by weights that were rounded to float16, whose range may not hold them. So
each column has a float32 *factor*, which multiplies its sums. Its scales and offsets are divided by
that, which brings its largest possible weight to the top of the range. The factor is a power of
two, or else the column's only scale or unit, so the division rounds nothing.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.codebook import INT8_BIAS
from text_generation_server.backends.cuda.gemm.format import UNIT_COLUMNS, Format, Storage
from text_generation_server.backends.cuda.operand import LARGEST_EXPONENT
from text_generation_server.weights import BLOCK_ROWS, CodedScales, NestedScales, PackedWeight
from text_generation_server.weights.scales import Scales

_LARGEST_CODE = {"int8": 128, "e4m3": 448}
_MOST_BINADES = 110
"""A column is scaled by no more than this, so that its factor stays a normal float32."""
_MANTISSA_BITS = 23


class Tables(NamedTuple):
    """Each is [rows, entries, columns] as it is built, and gets a first axis of tiles later."""

    scales: Tensor | None
    """A row is a group. Its entries are its one or two scales, and then as many offsets.

    Coded scales have two columns in each byte.
    """
    units: Tensor | None
    """A row is a super-block. Its entries are the unit of the scales, and that of any offsets.

    Coded scales have a float32 for each group and `UNIT_COLUMNS` columns instead.
    """
    zeros: Tensor | None
    """uint8, with a row for each group."""
    factors: Tensor | None
    """float32, in one row."""


class RowMap(NamedTuple):
    """Block b uses row `b >> shift` of a table. Uneven groups repeat their rows."""

    shift: int
    sources: Tensor
    """int64: the group that each row copies."""

    @classmethod
    def of(cls, ends: Sequence[int], padded_blocks: int) -> "RowMap":
        """`ends` has the block at which each group ends."""
        size = math.gcd(1 << padded_blocks.bit_length(), *ends[:-1])
        firsts = torch.arange(0, padded_blocks, size).clamp_(max=ends[-1] - 1)
        sources = torch.searchsorted(torch.tensor(ends), firsts, right=True)
        return cls(size.bit_length() - 1, sources)


def row_maps(matrix: PackedWeight, padded_blocks: int) -> tuple[RowMap, RowMap]:
    """The rows of the groups, and those of the units."""
    ends = list(accumulate(group.rows // BLOCK_ROWS for group in matrix.groups))
    groups = RowMap.of(ends, padded_blocks)
    if Format.of(matrix).units is None:
        return groups, groups
    span = -(-cast(NestedScales, matrix.scales).span // matrix.scales_per_group)
    return groups, RowMap.of([*ends[span - 1 : -1 : span], ends[-1]], padded_blocks)


def build_tables(matrix: PackedWeight, device: torch.device) -> Tables:
    """With the matrix's own rows, and a column for each of its columns."""
    form, scales = Format.of(matrix), matrix.scales
    zeros = None if matrix.zeros is None else matrix.zeros.to(device)[:, None]
    terms = [it for it in (scales, matrix.offsets) if it is not None]

    def by_group(tables: Sequence[Tensor]) -> Tensor:
        shape = (len(matrix.groups), form.scales_per_block, -1)
        return torch.cat([table.to(device).reshape(shape) for table in tables], dim=1)

    def as_factors(table: Scales) -> Tensor:
        return table.float().to(device)[:, None] / form.decoder.gain

    if form.scales is None:
        return Tables(None, None, zeros, as_factors(scales))
    if form.scales == "coded":
        coded = cast(CodedScales, scales)
        return Tables(by_group([coded.codes]), by_group([coded.units]), zeros, None)
    if form.scales not in _LARGEST_CODE:
        values, factors = _normalized(by_group([it.float() for it in terms]), matrix, 1)
        return Tables(_stored(values, form.scales), None, zeros, factors)
    nested = cast(list[NestedScales], terms)
    codes = by_group([it.codes.view(torch.uint8) for it in nested])
    codes = codes ^ INT8_BIAS if form.scales == "int8" else codes
    if form.units is None:
        return Tables(codes, None, zeros, as_factors(nested[0].units))
    units = torch.stack([it.units.to(device).float() for it in nested], dim=1)
    units, factors = _normalized(units, matrix, _LARGEST_CODE[form.scales])
    return Tables(codes, _stored(units, form.units), zeros, factors)


def pair_columns(coded: Tables) -> Tables:
    """Narrows the tables of coded scales, once their columns are padded."""
    codes, units = cast(Tensor, coded.scales), cast(Tensor, coded.units)
    paired = codes[..., 0::2] | codes[..., 1::2] << 4
    return coded._replace(scales=paired, units=units[..., ::UNIT_COLUMNS].float().contiguous())


def widened(entries: Tensor, storage: Storage) -> Tensor:
    """The float32 values of a table's entries."""
    if storage == "int8":
        return entries.float() - INT8_BIAS
    if storage == "e4m3":
        return entries.view(torch.float8_e4m3fn).float()
    if storage == "e8m0":
        return (entries.int() << _MANTISSA_BITS).view(torch.float32)
    return entries.float()


def _stored(values: Tensor, storage: Storage) -> Tensor:
    if storage == "e8m0":
        return (values.view(torch.int32) >> _MANTISSA_BITS).byte()
    dtype: torch.dtype = getattr(torch, storage)
    return values.to(dtype)


def _normalized(
    table: Tensor, matrix: PackedWeight, largest_code: int
) -> tuple[Tensor, Tensor | None]:
    """A float32 table of scales or units in float16's range, and the factors that restore it."""
    form = Format.of(matrix)
    if not form.has_factors:
        return table, None
    largest_value = 2.0 ** max(group.bits for group in matrix.groups)
    if matrix.codebook is not None:  # The scale itself must fit, however small the values are.
        largest_value = max(form.decoder.gain * matrix.codebook.nan_to_num().abs().max().item(), 1)
    terms = torch.unflatten(table.abs().amax(dim=0), 0, (1 + form.has_offsets, -1)).amax(dim=1)
    bounds = (terms[0] * largest_value + terms[1:].sum(dim=0)) * largest_code
    binades = LARGEST_EXPONENT + 1 - bounds.nan_to_num().frexp().exponent
    # The powers are made from exponent fields, so they are exact.
    powers = widened(binades.clamp(-_MOST_BINADES, _MOST_BINADES) + 127, "e8m0")
    return table * powers, (powers * form.decoder.gain).reciprocal()[None, None]
