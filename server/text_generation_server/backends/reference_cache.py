"""What a key or a value becomes in a quantized KV cache, in plain torch."""

from functools import cache

import torch
from torch import Tensor

from text_generation_server.backends.cache import padded_head_size

_SCALE_DIGITS = 5
"""The significant bits of a scale, which the cache stores in 12."""


def round_trip(heads: Tensor, bits: int) -> Tensor:
    """Rotates each head, rounds it to `2 ** bits` evenly spaced levels, and rotates it back."""
    rotation = _rotation(padded_head_size(heads.shape[-1]))[: heads.shape[-1]]
    rotated, half = heads @ rotation, 2 ** (bits - 1)
    mantissa, exponent = torch.frexp(rotated.abs().amax(dim=-1, keepdim=True) / half)
    scale = torch.ldexp((mantissa * 2**_SCALE_DIGITS).ceil(), exponent - _SCALE_DIGITS)
    levels = (rotated / scale).nan_to_num().floor().clamp(-half, half - 1) + 0.5
    return (levels * scale) @ rotation.T


@cache
def _rotation(size: int) -> Tensor:
    """A randomized Hadamard transform of the largest power of two that fits in `size`.

    If that leaves elements over, a second one follows at the other end.
    """
    matrix = torch.ones(1, 1)
    while 2 * len(matrix) <= size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = 1 - 2 * (torch.arange(len(matrix)) ** 2 * 0x9E3779B1 >> 31 & 1)
    matrix = signs[:, None] * matrix / len(matrix) ** 0.5
    rotation = torch.eye(size)
    for start in sorted({0, size - len(matrix)}):
        part = slice(start, start + len(matrix))
        rotation[:, part] = rotation[:, part] @ matrix
    return rotation
