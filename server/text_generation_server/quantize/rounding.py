"""Rounding to the nearest point of each group's grid.

Weights are [inputs, outputs] here. A group is a run of rows, with a grid for each column.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.exl2 import scale_units
from text_generation_server.matrix import CodedScales

_SMALLEST_HALF = 2.0**-24
_CODES = 16
_SCALE_FACTORS = (1.1, 1.0, 0.9, 0.8, 0.65)
"""Scales to try, relative to the one that just spans a column. Clipping pays at narrow widths."""


class AffineGroups(NamedTuple):
    values: Tensor
    """uint8 [inputs, outputs]."""
    scales: Tensor
    """float16 [groups, outputs]."""
    zeros: Tensor
    """uint8 [groups, outputs]."""


class CodedGroup(NamedTuple):
    values: Tensor
    """uint8 [rows, outputs], around a zero point of 2^(bits - 1)."""
    codes: Tensor
    """uint8 [outputs]."""
    scale_max: Tensor
    """float16 []."""


def round_affine(weight: Tensor, bits: int, group_rows: int, lowest_zero: int = 0) -> AffineGroups:
    """Grids that span each column's range, with zero points no lower than `lowest_zero`."""
    top = (1 << bits) - 1
    values, scales, zeros = [], [], []
    for rows in torch.split(weight, group_rows):
        group = rows.to(torch.float32, copy=True)
        low, high = group.amin(0).clamp(max=0), group.amax(0).clamp(min=0)
        # The second bound leaves room for the highest weight above a zero point that is raised.
        scale = _half_at_least(torch.maximum((high - low) / top, high / (top - lowest_zero)))
        zero = (-low / scale).round().clamp(lowest_zero, top)
        values.append(group.div_(scale.float()).round_().add_(zero).clamp_(0, top).byte())
        scales.append(scale)
        zeros.append(zero.byte())
    return AffineGroups(torch.cat(values), torch.stack(scales), torch.stack(zeros))


def round_coded(rows: Tensor, bits: int) -> CodedGroup:
    """One symmetric group, each column taking the scale code that suits it best."""
    group, zero = rows.float(), 1 << (bits - 1)
    spanning = group.abs().amax(0) / (zero - 0.5)
    scale_max = _half_at_least(spanning.max() / _CODES**2) * _CODES**2
    unit = scale_units(scale_max)
    wanted = torch.tensor(_SCALE_FACTORS)[:, None] * spanning
    codes = ((wanted / unit).sqrt().round().clamp(1, _CODES) - 1).byte()
    scales = CodedScales(codes, unit.expand_as(codes)).float()

    def steps(scale: Tensor) -> Tensor:
        return (group / scale).round_().clamp_(-zero, zero - 1)

    errors = torch.stack(
        [steps(scale).mul_(scale).sub_(group).square_().sum(0) for scale in scales]
    )
    best = errors.min(dim=0, keepdim=True).indices
    values = steps(scales.gather(0, best)).add_(zero).byte()
    return CodedGroup(values, codes.gather(0, best)[0], scale_max)


def _half_at_least(scale: Tensor) -> Tensor:
    """Rounds up to a positive float16. Small scales are subnormal, and rounding down would clip."""
    half = scale.clamp(min=_SMALLEST_HALF).half()
    return torch.where(half < scale, half.nextafter(half.new_tensor(torch.inf)), half)
