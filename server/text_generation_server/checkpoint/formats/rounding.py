"""How each value of `--quantize` rounds weights, following the library that it is named after.

Each function takes float32 [..., block] values, which it may overwrite, and their largest
magnitudes as [..., 1]. It returns their uint8 codes and the blocks' scales.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from text_generation_server.weights.codebooks import E4M3

_SMALLEST = torch.finfo(torch.float32).tiny
"""Stands in for the scale of a block of zeros."""
_E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max

NF4 = torch.tensor(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)
"""NormalFloat, from the QLoRA paper: quantiles of the normal distribution."""

_FP4_MAGNITUDES = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
FP4 = torch.cat([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
"""bitsandbytes' own 4-bit floats, which are not E2M1."""


class Rounding(NamedTuple):
    round: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    bits: int
    block_size: int | None = None
    """The inputs that share a scale. None means all of an output's."""
    codebook: Tensor | None = None
    scale_dtype: torch.dtype = torch.float32
    includes_tables: bool = False
    """Whether the embedding table and the head are rounded too."""


def _eetq(values: Tensor, absmax: Tensor) -> tuple[Tensor, Tensor]:
    """The scale is a 128th of the largest magnitude, and halves round away from zero."""
    scales = absmax / 128
    values /= scales.clamp(min=_SMALLEST)
    values += torch.tensor(0.5).copysign(values)
    return _int8_codes(values.trunc_()), scales


def _llm_int8(values: Tensor, absmax: Tensor) -> tuple[Tensor, Tensor]:
    values *= 127 / absmax.clamp(min=127 * _SMALLEST)
    return _int8_codes(values.round_()), absmax / 127


def _symmetric(bits: int, values: Tensor, absmax: Tensor) -> tuple[Tensor, Tensor]:
    """The extreme value takes the lowest code, which has no mirror image, as in GGUF's Q5_0."""
    zero = 1 << (bits - 1)
    extreme = absmax.where(values.amax(dim=-1, keepdim=True) == absmax, -absmax)
    scales = (extreme / -zero).half()
    levels = values.div_(scales).nan_to_num_(0).round_().clamp_(-zero, zero - 1)
    return levels.add_(zero).to(torch.uint8), scales


def _int8_codes(levels: Tensor) -> Tensor:
    return levels.clamp_(-128, 127).add_(128).to(torch.uint8)


def _fp8(values: Tensor, absmax: Tensor) -> tuple[Tensor, Tensor]:
    scales = absmax / _E4M3_MAX
    values /= scales.clamp(min=_SMALLEST)
    return values.clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _nearest(codebook: Tensor, values: Tensor, absmax: Tensor) -> tuple[Tensor, Tensor]:
    """Counts the midpoints below each value, which is several times faster than a binary search."""
    ascending, order = codebook.sort(stable=True)
    scaled = values.mul_(1 / absmax.clamp(min=_SMALLEST)).numpy()
    ranks = np.zeros(scaled.shape, np.uint8)
    for midpoint in ((ascending[:-1] + ascending[1:]) / 2).numpy():
        ranks += (scaled > midpoint).view(np.uint8)
    if not ascending.equal(codebook):
        ranks = order.byte().numpy().take(ranks)
    return torch.from_numpy(ranks), absmax


ROUNDINGS = {
    "eetq": Rounding(_eetq, 8),
    "bitsandbytes": Rounding(_llm_int8, 8),
    "bitsandbytes-nf4": Rounding(partial(_nearest, NF4), 4, 64, NF4),
    "bitsandbytes-fp4": Rounding(partial(_nearest, FP4), 4, 64, FP4),
    "fp8": Rounding(_fp8, 8, codebook=E4M3),
    # `--quantize` does not offer this one. It is for draft models, which cannot change an answer.
    "int5": Rounding(partial(_symmetric, 5), 5, 32, None, torch.float16, includes_tables=True),
}
