"""GGUF's I-quants, as codes into a codebook of at most 16 values.

IQ4 is stored that way. In IQ1 to IQ3 an index picks a vector of 4 or 8 weights from a grid, which
is expanded here to a code for each weight. A super-block has 256 weights, and for each 16 or 32 of
them a small `s`: their scale is `d * (2 * s + 1)`, times a power of two that goes in the codebook.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from text_generation_server.checkpoint.gguf.block_layout import (
    Array,
    Decoded,
    block_type,
    deinterleave,
    half,
    join,
    split,
)


def _tables(type_name: str) -> Any:
    """The `gguf` package's class for a type. Only I-quants pay for the import."""
    from gguf import quants

    tables = getattr(quants, type_name)
    tables.init_grid()
    return tables


def _codebook(values: Sequence[float] | Array) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


@cache
def _iq4_codebook() -> Tensor:
    return _codebook(_tables("IQ4_NL").kvalues)


@block_type({"d": 2, "qs": 16}, bits=4, codebook=_iq4_codebook)
def iq4_nl(d: Array, qs: Array) -> Decoded:
    return Decoded(split(qs, 4, run=16), half(d))


@block_type({"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128}, bits=4, codebook=_iq4_codebook)
def iq4_xs(d: Array, scales_h: Array, scales_l: Array, qs: Array) -> Decoded:
    scales = join(split(scales_l, 4), split(scales_h, 2), 4)
    return Decoded(split(qs, 4, run=16), scales.view(np.int8) - 32, half(d))


@cache
def _grid(type_name: str) -> Array:
    """Each vector as one integer, in whose bytes are its values' positions in `grid_map`."""
    tables = _tables(type_name)
    positions: Array = np.searchsorted(tables.grid_map, tables.grid.ravel()).astype(np.uint8)
    return positions.view(f"u{tables.grid_shape[1]}")


def _signed_codebook(type_name: str, bits: int, divisor: int) -> Callable[[], Tensor]:
    """The grid's magnitudes, padded with zeros, and then their negatives: the top bit is a sign."""

    def make() -> Tensor:
        magnitudes = np.array(_tables(type_name).grid_map) / divisor
        padded = np.pad(magnitudes, (0, (1 << bits - 1) - len(magnitudes)))
        return _codebook([*padded, *-padded])

    return cache(make)


def _signed_codes(type_name: str, indices: Array, signs: Array, bits: int) -> Array:
    """`signs` has a bit for each weight, which is set for a negative one."""
    magnitudes = _grid(type_name).take(indices).view(np.uint8)
    return join(magnitudes, np.unpackbits(signs, bitorder="little"), bits - 1)


def _with_parity(signs: Array) -> Array:
    """Seven signs of eight are stored. The last makes the number of negative weights even."""
    return join(signs, np.bitwise_count(signs) & 1, 7)


def _signs_and_scales(data: Array) -> tuple[Array, Array]:
    """A 32-bit word for each 32 weights has four times seven signs, and then `s`."""
    words = data.view(np.uint32)
    return _with_parity(_fields(words, 7).astype(np.uint8)), _odd(words >> 28)


def _fields(words: Array, bits: int) -> Array:
    """The lowest four fields of each word."""
    fields = [(words >> index * bits) & ((1 << bits) - 1) for index in range(4)]
    return np.stack(fields, axis=1).ravel()


def _indices(low: Array, high: Array) -> Array:
    return join(low, high.astype(np.uint16), 8)


def _odd(s: Array) -> Array:
    return 2 * s.astype(np.int8) + 1


_iq2_codebook = _signed_codebook("IQ2_XXS", bits=3, divisor=8)


@block_type({"d": 2, "qs": 64}, bits=3, codebook=_iq2_codebook)
def iq2_xxs(d: Array, qs: Array) -> Decoded:
    indices, words = deinterleave(qs, 2, run=4)
    signs, scales = _signs_and_scales(words)
    return Decoded(_signed_codes("IQ2_XXS", indices, signs, 3), scales, half(d))


@block_type({"d": 2, "qs": 64, "scales": 8}, bits=3, codebook=_iq2_codebook)
def iq2_xs(d: Array, qs: Array, scales: Array) -> Decoded:
    """Each 16 bits of `qs` are an index of nine bits, and seven signs."""
    words = qs.view(np.uint16)
    codes = _signed_codes("IQ2_XS", words & 511, _with_parity((words >> 9).astype(np.uint8)), 3)
    return Decoded(codes, _odd(split(scales, 4)), half(d))


@block_type({"d": 2, "qs": 32, "signs": 32, "qh": 8, "scales": 8}, bits=3, codebook=_iq2_codebook)
def iq2_s(d: Array, qs: Array, signs: Array, qh: Array, scales: Array) -> Decoded:
    codes = _signed_codes("IQ2_S", _indices(qs, split(qh, 2)), signs, 3)
    return Decoded(codes, _odd(split(scales, 4)), half(d))


@block_type(
    {"d": 2, "qs": 64, "words": 32}, bits=4, codebook=_signed_codebook("IQ3_XXS", bits=4, divisor=4)
)
def iq3_xxs(d: Array, qs: Array, words: Array) -> Decoded:
    signs, scales = _signs_and_scales(words)
    return Decoded(_signed_codes("IQ3_XXS", qs, signs, 4), scales, half(d))


@block_type(
    {"d": 2, "qs": 64, "qh": 8, "signs": 32, "scales": 4},
    bits=4,
    codebook=_signed_codebook("IQ3_S", bits=4, divisor=1),
)
def iq3_s(d: Array, qs: Array, qh: Array, signs: Array, scales: Array) -> Decoded:
    codes = _signed_codes("IQ3_S", _indices(qs, np.unpackbits(qh, bitorder="little")), signs, 4)
    return Decoded(codes, _odd(split(scales, 4)), half(d))


# An IQ1 weight is -1, 0 or 1 from the grid, plus 1/8, or minus 1/8 if a bit says so.
_IQ1_S_CODEBOOK = _codebook([-7 / 8, 1 / 8, 9 / 8, 0])
_IQ1_M_CODEBOOK = _codebook([-7 / 8, 1 / 8, 9 / 8, -9 / 8, -1 / 8, 7 / 8, 0, 0])


@cache
def _iq1_grid(subtracted: tuple[int, int, int]) -> Array:
    """The 2,048 vectors, and then the same with the codes that -1, 0 and 1 have less 1/8."""
    added = _grid("IQ1_S")
    return np.concatenate([added, np.array(subtracted, np.uint8)[added.view("u1")].view("u8")])


@block_type({"d": 2, "qs": 32, "qh": 16}, bits=2, codebook=lambda: _IQ1_S_CODEBOOK)
def iq1_s(d: Array, qs: Array, qh: Array) -> Decoded:
    """Each 16 bits of `qh` are the high bits of four indices, `s`, and the bit that subtracts.

    That bit covers all the weights of a scale, and `x - 1/8` is `-(-x + 1/8)`. Negating the
    vectors and their scale therefore leaves three values, which fit in two bits.
    """
    words = qh.view(np.uint16)
    subtracts = words >> 15
    indices = _indices(qs, join(_fields(words, 3), subtracts.repeat(4), 3))
    scales = _odd((words >> 12) & 7) * (1 - 2 * subtracts.astype(np.int8))
    return Decoded(_iq1_grid((2, 1, 0)).take(indices).view(np.uint8), scales, half(d))


@block_type({"qs": 32, "qh": 16, "scales": 8}, bits=3, codebook=lambda: _IQ1_M_CODEBOOK)
def iq1_m(qs: Array, qh: Array, scales: Array) -> Decoded:
    """A nibble of `qh` has an index's high bits, and the bit that subtracts.

    Each 16 bits of `scales` are four times `s`, and then a nibble of `d`.
    """
    codes = _iq1_grid((3, 4, 5)).take(_indices(qs, split(qh, 4))).view(np.uint8)
    words = scales.view(np.uint16)
    nibbles = (words >> 12).astype(np.uint8)
    return Decoded(codes, _odd(_fields(words, 3)), half(join(nibbles[::2], nibbles[1::2], 4)))


TYPES = {
    "IQ1_S": iq1_s,
    "IQ1_M": iq1_m,
    "IQ2_XXS": iq2_xxs,
    "IQ2_XS": iq2_xs,
    "IQ2_S": iq2_s,
    "IQ3_XXS": iq3_xxs,
    "IQ3_S": iq3_s,
    "IQ4_NL": iq4_nl,
    "IQ4_XS": iq4_xs,
}
