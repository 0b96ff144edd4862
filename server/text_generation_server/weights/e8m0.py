"""E8M0, the scales of the MX formats: byte e stands for 2^(e - 127), and 255 for NaN."""

import torch
from torch import Tensor

_NAN = 255
_FLOAT16_RANGE = range(127 - 24, 127 + 16)
"""The bytes whose values float16 holds, its subnormals included."""


def e8m0_scales(exponents: Tensor) -> Tensor:
    """uint8 as float16 if that holds every one exactly, and else as float32. Meta gives float16."""
    if exponents.is_meta or not exponents.numel():
        return exponents.half()
    lowest, highest = map(int, exponents.aminmax())
    if highest == _NAN:
        raise ValueError("a scale is NaN")
    scales = exponents.view(torch.float8_e8m0fnu).float()
    return scales.half() if lowest in _FLOAT16_RANGE and highest in _FLOAT16_RANGE else scales
