"""Grids, and rounding to their nearest points.

Weights are [inputs, outputs] here. A group is a run of rows, with a grid for each column.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from text_generation_server.weights import Group


class Grid(NamedTuple):
    """`weight = (value - zero) * scale`, with float32 [outputs] that the format stores exactly.

    A set of candidate grids has the same fields, as [candidates, outputs].
    """

    bits: int
    scale: Tensor
    zero: Tensor
    codes: Tensor | None = None
    """uint8 [outputs], where the scales are stored as codes."""
    scale_max: Tensor | None = None
    """float16 []: the scale of the highest code."""

    def steps(self, rows: Tensor) -> Tensor:
        """The nearest `value - zero`."""
        return (rows / self.scale).round_().clamp_(-self.zero, (1 << self.bits) - 1 - self.zero)

    def losses(self, rows: Tensor, costs: Tensor | None = None) -> Tensor:
        """[candidates, outputs]: the squared errors of rounding to nearest, times rows' costs."""
        pairs = zip(self.scale, self.zero, strict=True)
        grids = (Grid(self.bits, scale, zero) for scale, zero in pairs)
        errors = (each.steps(rows).mul_(each.scale).sub_(rows).square_() for each in grids)
        return torch.stack([each.sum(0) if costs is None else costs @ each for each in errors])

    def take(self, indices: Tensor) -> Grid:
        """Picks candidate `indices[j]` for column j."""
        scale, zero = (each.gather(0, indices[None])[0] for each in (self.scale, self.zero))
        codes = None if self.codes is None else self.codes.gather(0, indices[None])[0]
        return Grid(self.bits, scale, zero, codes, self.scale_max)


def join_columns(grids: Sequence[Grid], order: Tensor) -> Grid:
    """Puts grids side by side, and then takes their columns in `order`."""
    scale = torch.cat([each.scale for each in grids])[order]
    zero = torch.cat([each.zero for each in grids])[order]
    codes = [each.codes for each in grids if each.codes is not None]
    return grids[0]._replace(
        scale=scale, zero=zero, codes=torch.cat(codes)[order] if codes else None
    )


class GridType(Protocol):
    """The grids that a format can store."""

    def fit(self, rows: Tensor, bits: int) -> Grid:
        """A group's grid for rounding to nearest, when nothing is known of the inputs."""

    def candidates(self, rows: Tensor, bits: int, peak: Tensor) -> Grid:
        """The grids worth trying, most of which clip the largest weights.

        `rows` may be some of a group's columns, and `peak` is the largest magnitude in all of them.
        """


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


def round_to_nearest(weight: Tensor, groups: Sequence[Group], grid_type: GridType) -> Rounded:
    values, grids = [], []
    for stored, group in zip(split_rows(weight, groups), groups, strict=True):
        rows = stored.float()
        grids.append(grid := grid_type.fit(rows, group.bits))
        values.append(grid.steps(rows).add_(grid.zero).byte())
    return Rounded(torch.cat(values), groups, grids)
