"""How a GGUF block type is described, and the bit operations that the descriptions share.

A decoder is given each field of many blocks as one flat array of bytes, and returns flat arrays in
the order of the weights. numpy is slow along short axes, and flat arrays have none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from text_generation_server.weights.scales import Scales

Array = NDArray[Any]


class Decoded(NamedTuple):
    """The parts of a `PackedWeight`. How many weights share an entry follows from the lengths."""

    codes: Array
    """uint8, one for each weight."""
    scales: Array
    """float16, or the int8 codes of nested scales."""
    units: Array | None = None
    """float16: the super-blocks' scales, if the scales are nested."""
    offsets: Array | None = None
    offset_units: Array | None = None


Decoder = Callable[..., Decoded]


@dataclass(frozen=True)
class BlockType:
    bits: int
    """The width of the codes in memory."""
    record: np.dtype[np.void]
    """One block in the file."""
    decoder: Decoder
    codebook: Callable[[], Tensor] | None
    read_scales: Callable[[Tensor], Scales] | None
    """Converts the whole table of scales, if the decoder leaves them as bytes."""

    def decode(self, rows: Array) -> Decoded:
        """`rows` is uint8 [outputs, the bytes of whole blocks]."""
        records = rows.view(self.record)
        names = self.record.names or ()
        return self.decoder(**{name: records[name].copy().view(np.uint8).ravel() for name in names})

    @cached_property
    def one_block(self) -> Decoded:
        """A block of zeros, which shows each part's type and its entries for each block."""
        return self.decode(np.zeros((1, self.record.itemsize), np.uint8))

    @property
    def weights(self) -> int:
        return len(self.one_block.codes)


def block_type(
    fields: dict[str, int],
    bits: int,
    codebook: Callable[[], Tensor] | None = None,
    read_scales: Callable[[Tensor], Scales] | None = None,
) -> Callable[[Decoder], BlockType]:
    """`fields` has the size in bytes of each field of a block, in order, under ggml's names."""
    record = np.dtype([(name, f"V{size}") for name, size in fields.items()])
    return lambda decoder: BlockType(bits, record, decoder, codebook, read_scales)


def half(data: Array) -> Array:
    values = data.view(np.float16)
    if not np.isfinite(values).all():
        raise ValueError("a scale is not finite")
    return values


def split(data: Array, bits: int, run: int = 1) -> Array:
    """The fields of bytes: the lowest `bits` of each of `run` bytes, then the next, and so on."""
    return interleave([(data >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], run)


def interleave(arrays: list[Array], run: int) -> Array:
    """Takes `run` bytes from each array in turn."""
    return np.stack([array.view(f"V{run}") for array in arrays], axis=1).view(np.uint8).ravel()


def deinterleave(data: Array, count: int, run: int) -> list[Array]:
    """The `count` arrays that `interleave` would make `data` of."""
    runs = data.view(f"V{run}")
    return [runs[index::count].copy().view(np.uint8) for index in range(count)]


def join(low: Array, high: Array, low_bits: int) -> Array:
    """Codes from their low and high bits. numpy multiplies bytes faster than it shifts them."""
    joined: Array = low + high * (1 << low_bits)
    return joined
