"""Each group's grid, and rounding to its nearest point.

Weights are [inputs, outputs] here. A group is a run of rows, with a grid for each column. A row's
cost is the loss for a squared error of 1 in it. Given costs, the fit searches for the grid with the
least loss, which usually clips the largest weights.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.exl2 import scale_units
from text_generation_server.weights import CodedScales, Group

_SMALLEST_HALF = 2.0**-24
_CODES = 16
_SCALE_FACTORS = (1.1, 1.0, 0.9, 0.8, 0.65)
"""Scales to try, relative to the one that just spans a column. Clipping pays at narrow widths."""
_FINE_SCALE_FACTORS = (1.1, 1.02, 0.95, 0.88, 0.8, 0.7, 0.6, 0.5)
_CLIPPING_STEP = {2: 0.17, 3: 0.11, 4: 0.065, 8: 0.005}
"""Each end of a column's range is moved in by up to three steps, as shares of its length."""
_SYMMETRIC_STEPS = [index / 3 for index in range(-4, 12)]
"""A symmetric range has one free end, so the same number of trials moves it by finer steps."""


class Grid(NamedTuple):
    """`weight = (value - zero) * scale`, with float32 [outputs] that the format stores exactly."""

    bits: int
    scale: Tensor
    zero: Tensor
    codes: Tensor | None = None
    """uint8 [outputs], where the scales are stored as codes."""
    scale_max: Tensor | None = None
    """float16 []: the scale of the highest code."""

    @property
    def step_range(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest of `value - zero`."""
        return -self.zero, (1 << self.bits) - 1 - self.zero

    def steps(self, rows: Tensor) -> Tensor:
        return (rows / self.scale).round_().clamp_(*self.step_range)

    def squared_errors(self, rows: Tensor) -> Tensor:
        return self.steps(rows).mul_(self.scale).sub_(rows).square_()


Fit = Callable[[Tensor, int, Tensor | None], Grid]
"""A group's grid, from its float32 rows, its width, and perhaps the cost of each row."""


class Rounded(NamedTuple):
    values: Tensor
    """uint8 [inputs, outputs], with the rows in stored order."""
    groups: Sequence[Group]
    grids: list[Grid]

    def by_group(self) -> Iterator[tuple[Group, Tensor, Grid]]:
        return zip(self.groups, split_rows(self.values, self.groups), self.grids, strict=True)

    def dequantize(self) -> Tensor:
        return torch.cat([(values - grid.zero) * grid.scale for _, values, grid in self.by_group()])


def split_rows(x: Tensor, groups: Sequence[Group]) -> tuple[Tensor, ...]:
    return torch.split(x, [group.rows for group in groups])


def round_to_nearest(weight: Tensor, groups: Sequence[Group], fit: Fit) -> Rounded:
    values, grids = [], []
    for stored, group in zip(split_rows(weight, groups), groups, strict=True):
        rows = stored.float()
        grids.append(grid := fit(rows, group.bits, None))
        values.append(grid.steps(rows).add_(grid.zero).byte())
    return Rounded(torch.cat(values), groups, grids)


def fit_affine(
    rows: Tensor,
    bits: int,
    costs: Tensor | None,
    lowest_zero: int = 0,
    scale_type: torch.dtype = torch.float16,
) -> Grid:
    """Fits a scale, and a zero point of at least `lowest_zero`. Without costs, nothing clips."""
    top = (1 << bits) - 1
    shares = [1.0] if costs is None else [1 - step * _CLIPPING_STEP[bits] for step in range(4)]
    low_shares, high_shares = rows.new_tensor(list(product(shares, shares))).T[:, :, None]
    low, high = low_shares * rows.amin(0).clamp(max=0), high_shares * rows.amax(0).clamp(min=0)
    # The second bound leaves room for the highest weight above a zero point that is raised.
    spanning = torch.maximum((high - low) / top, high / (top - lowest_zero))
    scales = _half_at_least(spanning, scale_type).float()
    zeros = (-low / scales).round().clamp(lowest_zero, top)
    if costs is None:
        return Grid(bits, scales[0], zeros[0])
    best = _cheapest(rows, costs, [Grid(bits, *pair) for pair in zip(scales, zeros, strict=True)])
    return Grid(bits, scales.gather(0, best)[0], zeros.gather(0, best)[0])


def fit_symmetric(
    rows: Tensor, bits: int, costs: Tensor | None, scale_type: torch.dtype = torch.float16
) -> Grid:
    """Fits a positive scale to a zero point in the middle. Without costs, nothing clips.

    The grid has one more step below zero than above, and reaches half a step past either end.
    """
    middle = 1 << (bits - 1)
    spanning = torch.maximum(rows.amax(0) / (middle - 0.5), rows.amin(0) / -(middle + 0.5))
    steps = [0] if costs is None else _SYMMETRIC_STEPS
    shares = 1 - rows.new_tensor(steps)[:, None] * _CLIPPING_STEP[bits]
    scales = _half_at_least(shares * spanning, scale_type).float()
    zero = torch.full_like(spanning, middle)
    if costs is None:
        return Grid(bits, scales[0], zero)
    best = _cheapest(rows, costs, [Grid(bits, scale, zero) for scale in scales])
    return Grid(bits, scales.gather(0, best)[0], zero)


def fit_coded(rows: Tensor, bits: int, costs: Tensor | None) -> Grid:
    """Fits a symmetric grid, in which each column takes its best 4-bit scale code."""
    middle = 1 << (bits - 1)
    spanning = rows.abs().amax(0) / (middle - 0.5)
    scale_max = _half_at_least(spanning.max() / _CODES**2) * _CODES**2
    unit = scale_units(scale_max)
    factors = _SCALE_FACTORS if costs is None else _FINE_SCALE_FACTORS
    wanted = rows.new_tensor(factors)[:, None] * spanning
    codes = ((wanted / unit).sqrt().round().clamp(1, _CODES) - 1).byte()
    scales = CodedScales(codes, unit.expand_as(codes)).float()
    zero = torch.full_like(spanning, middle)
    best = _cheapest(rows, costs, [Grid(bits, scale, zero) for scale in scales])
    return Grid(bits, scales.gather(0, best)[0], zero, codes.gather(0, best)[0], scale_max)


def _cheapest(rows: Tensor, costs: Tensor | None, grids: Sequence[Grid]) -> Tensor:
    """[1, outputs]: the index of each column's best grid."""
    errors = (grid.squared_errors(rows) for grid in grids)
    losses = [each.sum(0) if costs is None else costs @ each for each in errors]
    return torch.stack(losses).min(dim=0, keepdim=True).indices


def _half_at_least(scale: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """Rounds up to a positive 16-bit float. Small scales are coarse; rounding down would clip."""
    half = scale.clamp(min=_SMALLEST_HALF).to(dtype)
    return torch.where(half < scale, half.nextafter(half.new_tensor(torch.inf)), half)
