"""The parts of Triton kernels that write an `Operand`. `scales` is None if it is not scaled."""

import triton
import triton.language as tl

from text_generation_server.backends.cuda import operand

_LARGEST_EXPONENT = tl.constexpr(operand.LARGEST_EXPONENT)


@triton.jit
def float16_scale(bound):
    """The power of two that brings magnitudes up to `bound` into float16's range, and its inverse.

    Both are made from exponent fields, so they are exact. The clamp keeps both normal.
    """
    field = tl.maximum((bound.to(tl.int32, bitcast=True) >> 23 & 0xFF) - _LARGEST_EXPONENT, 1)
    scale = (field << 23).to(tl.float32, bitcast=True)
    return scale, ((254 - field) << 23).to(tl.float32, bitcast=True)


@triton.jit
def store_scale(place, bound):
    """Stores the scale of a row whose magnitudes are at most `bound`, and returns its inverse."""
    scale, inverse = float16_scale(bound)
    tl.store(place, scale)
    return inverse


@triton.jit
def gather_row(x, width, order, rows, values, scales, token, tile: tl.constexpr):
    """Writes the row at `x` as row `token` of the operand."""
    places = tl.arange(0, tile)
    factor = 1.0
    if scales is not None:
        largest = tl.zeros((tile,), tl.float32)
        for start in range(0, width, tile):
            part = tl.load(x + start + places, start + places < width, other=0.0)
            largest = tl.maximum(largest, tl.abs(part.to(tl.float32)))
        factor = store_scale(scales + token, tl.max(largest))
    for start in range(0, rows, tile):
        inside = start + places < rows
        sources = tl.load(order + start + places, inside, other=-1)
        part = tl.load(x + sources, sources >= 0, other=0.0).to(tl.float32)
        tl.store(values + token * rows + start + places, part * factor, inside)
