"""The three kinds of grid that the formats store: affine, symmetric, and EXL2's with coded scales.

A column's spanning scale is the smallest that clips none of its weights. Candidates have shares of
it. They differ in how much they clip, but also in how the weights happen to fall between their
points, so a search gains even among candidates that are equally good on average.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.exl2 import scale_units
from text_generation_server.quantize.rounding import Grid
from text_generation_server.weights import CodedScales

_SMALLEST_HALF = 2.0**-24
_CANDIDATES = 12
_SHARES = {2: (0.45, 0.95), 3: (0.66, 1.0), 4: (0.8, 1.0), 8: (0.985, 1.01)}
"""By width, the lowest and the highest share of the spanning scale. Narrow widths clip more."""
_CENTRES = (0.6, 1.0)
"""Candidates take turns to centre on these shares of the way from zero to a column's midpoint.

A centre nearer to zero clips only the end that has an outlier.
"""
_CODES = 16
_RTN_SHARES = (1.1, 1.0, 0.9, 0.8, 0.65)
_CODED_SHARES = {2: 0.75, 3: 0.9, 4: 1.0, 5: 1.02, 6: 1.04, 8: 1.05}
_CODE_OFFSETS = (-2, -1, 0, 1, 2)


@dataclass(frozen=True)
class Affine:
    """A scale, and a zero point of at least `lowest_zero`."""

    lowest_zero: int = 0
    scale_type: torch.dtype = torch.float16

    def fit(self, rows: Tensor, bits: int) -> Grid:
        low, _, spanning = self._range(rows, bits)
        scale = _stored_at_least(spanning, self.scale_type).float()
        return Grid(bits, scale, (-low / scale).round().clamp(self.lowest_zero, (1 << bits) - 1))

    def candidates(self, rows: Tensor, bits: int, peak: Tensor) -> Grid:
        top, (low, high, spanning) = (1 << bits) - 1, self._range(rows, bits)
        scales = _shares_of(spanning, bits, self.scale_type)
        centres = rows.new_tensor(_CENTRES).repeat(_CANDIDATES // len(_CENTRES))[:, None]
        zeros = top / 2 - centres * (low + high) / 2 / scales
        return Grid(bits, scales, zeros.round().clamp(self.lowest_zero, top))

    def _range(self, rows: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each column's ends, which take in zero, and its spanning scale."""
        top, low, high = (1 << bits) - 1, rows.amin(0).clamp(max=0), rows.amax(0).clamp(min=0)
        # The second bound leaves room for the highest weight above a zero point that is raised.
        return low, high, torch.maximum((high - low) / top, high / (top - self.lowest_zero))


@dataclass(frozen=True)
class Symmetric:
    """A positive scale, and a zero point in the middle, with one more step below than above."""

    scale_type: torch.dtype = torch.float16

    def fit(self, rows: Tensor, bits: int) -> Grid:
        return _centred(bits, _stored_at_least(_spanning(rows, bits), self.scale_type).float())

    def candidates(self, rows: Tensor, bits: int, peak: Tensor) -> Grid:
        return _centred(bits, _shares_of(_spanning(rows, bits), bits, self.scale_type))


class Coded:
    """A symmetric grid whose scale is a 4-bit code, relative to the group's largest scale."""

    def fit(self, rows: Tensor, bits: int) -> Grid:
        spanning = rows.abs().amax(0) / ((1 << (bits - 1)) - 0.5)
        wanted = rows.new_tensor(_RTN_SHARES)[:, None] * spanning
        grids = _coded(bits, wanted, spanning.max(), 0)
        return grids.take(grids.losses(rows).min(0).indices)

    def candidates(self, rows: Tensor, bits: int, peak: Tensor) -> Grid:
        share, reach = _CODED_SHARES[bits], (1 << (bits - 1)) - 0.5
        offsets = rows.new_tensor(_CODE_OFFSETS)[:, None]
        return _coded(bits, share * _spanning(rows, bits), share * peak / reach, offsets)


def _coded(bits: int, wanted: Tensor, largest: Tensor, offsets: Tensor | int) -> Grid:
    """The grids whose codes are `offsets` away from those nearest to the `wanted` scales."""
    scale_max = _stored_at_least(largest / _CODES**2, torch.float16) * _CODES**2
    unit = scale_units(scale_max)
    codes = (((wanted / unit).sqrt().round() + offsets).clamp(1, _CODES) - 1).byte()
    scales = CodedScales(codes, unit.expand_as(codes)).float()
    return _centred(bits, scales)._replace(codes=codes, scale_max=scale_max)


def _centred(bits: int, scales: Tensor) -> Grid:
    return Grid(bits, scales, torch.full_like(scales, 1 << (bits - 1)))


def _spanning(rows: Tensor, bits: int) -> Tensor:
    """For a zero point in the middle. A grid reaches half a step past either end."""
    middle = 1 << (bits - 1)
    return torch.maximum(rows.amax(0) / (middle - 0.5), rows.amin(0) / -(middle + 0.5))


def _shares_of(spanning: Tensor, bits: int, scale_type: torch.dtype) -> Tensor:
    shares = torch.linspace(*_SHARES[bits], _CANDIDATES, device=spanning.device)
    return _stored_at_least(shares[:, None] * spanning, scale_type).float()


def _stored_at_least(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds up to a positive 16-bit float. Tiny scales are coarse, so rounding down would clip."""
    stored = scale.clamp(min=_SMALLEST_HALF).to(dtype)
    return torch.where(stored < scale, stored.nextafter(stored.new_tensor(torch.inf)), stored)
