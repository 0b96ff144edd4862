"""The GGUF block types that store a code for each weight.

A legacy block has 32 weights and a float16 scale `d`. A K-quant's super-block has 256 weights, and
a small integer for each 16 or 32 of them, which `d` multiplies. `m` and `dmin` do the same for the
offsets. `qs` and `ql` hold the codes' low bits, and `qh` and `hmask` their high ones.
"""

import numpy as np
import torch
from torch import Tensor

from text_generation_server.checkpoint.gguf.block_layout import (
    Array,
    Decoded,
    block_type,
    deinterleave,
    half,
    interleave,
    join,
    split,
)
from text_generation_server.weights import NestedScales
from text_generation_server.weights.codebooks import E2M1
from text_generation_server.weights.e8m0 import e8m0_scales


@block_type({"d": 2, "qs": 16}, bits=4)
def q4_0(d: Array, qs: Array) -> Decoded:
    return Decoded(split(qs, 4, run=16), half(d))


@block_type({"d": 2, "m": 2, "qs": 16}, bits=4)
def q4_1(d: Array, m: Array, qs: Array) -> Decoded:
    return Decoded(split(qs, 4, run=16), half(d), offsets=half(m))


@block_type({"d": 2, "qh": 4, "qs": 16}, bits=5)
def q5_0(d: Array, qh: Array, qs: Array) -> Decoded:
    return Decoded(_five_bit_codes(qs, qh), half(d))


@block_type({"d": 2, "m": 2, "qh": 4, "qs": 16}, bits=5)
def q5_1(d: Array, m: Array, qh: Array, qs: Array) -> Decoded:
    return Decoded(_five_bit_codes(qs, qh), half(d), offsets=half(m))


def _five_bit_codes(qs: Array, qh: Array) -> Array:
    return join(split(qs, 4, run=16), np.unpackbits(qh, bitorder="little"), 4)


@block_type({"d": 2, "qs": 32}, bits=8)
def q8_0(d: Array, qs: Array) -> Decoded:
    """The codes are signed, and flipping the top bit adds the zero point of 128."""
    return Decoded(qs ^ 0x80, half(d))


@block_type({"scales": 16, "qs": 64, "d": 2, "dmin": 2}, bits=2)
def q2_k(scales: Array, qs: Array, d: Array, dmin: Array) -> Decoded:
    signed_scales, mins = (scales & 15).view(np.int8), (scales >> 4).view(np.int8)
    return Decoded(split(qs, 2, run=32), signed_scales, half(d), -mins, half(dmin))


@block_type({"hmask": 32, "qs": 64, "scales_l": 8, "scales_h": 4, "d": 2}, bits=3)
def q3_k(hmask: Array, qs: Array, scales_l: Array, scales_h: Array, d: Array) -> Decoded:
    codes = join(split(qs, 2, run=32), split(hmask, 1, run=32), 2)
    scales = join(split(scales_l, 4, run=8), split(scales_h, 2, run=4), 4)
    return Decoded(codes, scales.view(np.int8) - 32, half(d))


@block_type({"d": 2, "dmin": 2, "scales": 12, "qs": 128}, bits=4)
def q4_k(d: Array, dmin: Array, scales: Array, qs: Array) -> Decoded:
    return _with_six_bit_scales(split(qs, 4, run=32), d, dmin, scales)


@block_type({"d": 2, "dmin": 2, "scales": 12, "qh": 32, "qs": 128}, bits=5)
def q5_k(d: Array, dmin: Array, scales: Array, qh: Array, qs: Array) -> Decoded:
    codes = join(split(qs, 4, run=32), split(qh, 1, run=32), 4)
    return _with_six_bit_scales(codes, d, dmin, scales)


def _with_six_bit_scales(codes: Array, d: Array, dmin: Array, packed: Array) -> Decoded:
    """`packed` has the first four scales and then the first four minimums, a byte each.

    The last four of each have their low bits in the last four bytes, and their high ones at the
    top of the first eight.
    """
    first_scales, first_mins, last = deinterleave(packed, 3, run=4)
    scales, mins = (
        interleave([first & 63, join(low, first >> 6, 4)], run=4).view(np.int8)
        for first, low in ((first_scales, last & 15), (first_mins, last >> 4))
    )
    return Decoded(codes, scales, half(d), -mins, half(dmin))


@block_type({"ql": 128, "qh": 64, "scales": 16, "d": 2}, bits=6)
def q6_k(ql: Array, qh: Array, scales: Array, d: Array) -> Decoded:
    codes = join(split(ql, 4, run=64), split(qh, 2, run=32), 4)
    return Decoded(codes, scales.view(np.int8), half(d))


@block_type({"qs_0": 32, "qs_1": 16, "qh": 4, "d": 2}, bits=2)
def tq1_0(qs_0: Array, qs_1: Array, qh: Array, d: Array) -> Decoded:
    """A byte is a fraction of 256, whose first five digits in base 3 are codes (four in `qh`)."""
    fractions = [
        interleave([data * 3**digit for digit in range(digits)], run).reshape(-1, digits * run)
        for data, digits, run in ((qs_0, 5, 32), (qs_1, 5, 16), (qh, 4, 4))
    ]
    thirds = np.concatenate(fractions, axis=1).ravel()
    return _ternary((thirds > 85).view(np.uint8) + (thirds > 170).view(np.uint8), d)


@block_type({"qs": 64, "d": 2}, bits=2)
def tq2_0(qs: Array, d: Array) -> Decoded:
    return _ternary(split(qs, 2, run=32), d)


def _ternary(codes: Array, d: Array) -> Decoded:
    """`(code - 1) * d` is `((3 - code) - 2) * -d`, which needs no table of zero points."""
    return Decoded(3 - codes, -half(d))


@block_type({"e": 1, "qs": 16}, bits=4, codebook=lambda: E2M1, read_scales=e8m0_scales)
def mxfp4(e: Array, qs: Array) -> Decoded:
    return Decoded(split(qs, 4, run=16), e)


def _e4m3_scales(table: Tensor) -> NestedScales:
    """The units are float32 ones, into which a reader can multiply the tensor's own scale."""
    units = table.new_ones((1, table.shape[1]), dtype=torch.float32)
    return NestedScales(table.view(torch.float8_e4m3fn), units, len(table))


@block_type({"d": 4, "qs": 32}, bits=4, codebook=lambda: E2M1, read_scales=_e4m3_scales)
def nvfp4(d: Array, qs: Array) -> Decoded:
    """Each 16 weights have a scale in E4M3, without its sign."""
    if d.max() >= 0x7F:
        raise ValueError("a scale is NaN or negative")
    return Decoded(split(qs, 4, run=8), d)


TYPES = {
    "Q4_0": q4_0,
    "Q4_1": q4_1,
    "Q5_0": q5_0,
    "Q5_1": q5_1,
    "Q8_0": q8_0,
    "Q2_K": q2_k,
    "Q3_K": q3_k,
    "Q4_K": q4_k,
    "Q5_K": q5_k,
    "Q6_K": q6_k,
    "TQ1_0": tq1_0,
    "TQ2_0": tq2_0,
    "MXFP4": mxfp4,
    "NVFP4": nvfp4,
}
