"""Decodes a step's part of the tables of `tables.py`, in registers, as `decode_jit.py` does."""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import codebook, format
from text_generation_server.backends.cuda.gemm.decode_jit import (
    BASE_1024,
    INT8_BIAS,
    THREADS,
    TILE_COLUMNS,
    as_float16,
    e4m3_pairs,
)

UNIT_COLUMNS = tl.constexpr(format.UNIT_COLUMNS)
E4M3_GAIN = tl.constexpr(codebook.E4M3_GAIN)


@triton.jit
def table_row(step, first_row, shift):
    """[THREADS, 1]: the row of a table that each thread's block uses."""
    block = 4 * step + tl.arange(0, THREADS)[:, None] % 4
    return (first_row + (block >> shift)).to(tl.int64)


@triton.jit
def decode_zeros(zeros, group, BITS: tl.constexpr):
    """float16 [THREADS, 4], or the middle of the codes if the matrix has no zero points."""
    if zeros is None:
        zero = tl.full((1, 1), 1 << (BITS - 1), tl.float16)
    else:
        zero = as_float16(_fields(zeros, group, 8) | BASE_1024) - 1024.0
    return zero


@triton.jit
def decode_scales(scales, units, group, unit, FORMAT: tl.constexpr):
    """The exact scales and offsets, each [THREADS, 4, scales of a block] in float16 or float32."""
    if scales is None:
        scale = tl.full((1, 1, 1), 1, tl.float16)
    elif FORMAT.scales == "coded":
        place = group * (TILE_COLUMNS // UNIT_COLUMNS) + _column() // UNIT_COLUMNS
        root = as_float16(_fields(scales, group, 4) | BASE_1024) - 1023.0
        shared = tl.load(units + place).to(tl.float32, bitcast=True)
        scale = (root * root * shared.to(tl.float16))[:, :, None]
    else:
        scale = _term(scales, units, group, unit, FORMAT, 0)
    if FORMAT.has_offsets:
        offset = _term(scales, units, group, unit, FORMAT, 1)
    else:
        offset = tl.zeros((1, 1, 1), tl.float16)
    return scale, offset


@triton.jit
def _term(scales, units, group, unit, FORMAT: tl.constexpr, TERM: tl.constexpr):
    """Term 0 is the scales, and term 1 the offsets."""
    TERMS: tl.constexpr = 2 if FORMAT.has_offsets else 1
    entry = (group * TERMS + TERM) * FORMAT.scales_per_block
    term = load_floats(scales, entry, FORMAT.scales)
    if FORMAT.scales_per_block == 2:
        term = tl.join(term, load_floats(scales, entry + 1, FORMAT.scales))
    else:
        term = term[:, :, None]
    if units is not None:
        shared = load_floats(units, unit * TERMS + TERM, FORMAT.units)
        term = term.to(tl.float32) * shared.to(tl.float32)[:, :, None]
    return term


@triton.jit
def load_floats(table, entry, STORAGE: tl.constexpr):
    """[THREADS, 4], in float16 if that holds every value of the type, and otherwise in float32."""
    if STORAGE == "int8":
        floats = as_float16(_fields(table, entry, 8) | BASE_1024) - (1024.0 + INT8_BIAS)
    elif STORAGE == "e4m3":
        floats = as_float16(e4m3_pairs(_fields(table, entry, 8))) * (1 / E4M3_GAIN)
    elif STORAGE == "e8m0":
        floats = (_fields(table, entry, 8) << 23).to(tl.float32, bitcast=True)
    elif STORAGE == "float16":
        floats = as_float16(_fields(table, entry, 16))
    elif STORAGE == "bfloat16":
        floats = (_fields(table, entry, 16) << 16).to(tl.float32, bitcast=True)
    else:
        floats = _fields(table, entry, 32).to(tl.float32, bitcast=True)
    return floats


@triton.jit
def _fields(table, entry, BITS: tl.constexpr):
    """int32 [THREADS, 4], from a table that has `BITS` for each column."""
    WORDS: tl.constexpr = (4 * BITS + 31) // 32
    first_bit = _column() * BITS
    row = table + entry * (TILE_COLUMNS * BITS // 32)
    words = tl.load(row + first_bit // (32 * WORDS) * WORDS + tl.arange(0, WORDS)[None, :])
    if BITS == 4:
        words >>= first_bit % 32
    if BITS <= 8:
        words = tl.join(words, words >> (2 * BITS)).reshape(THREADS, 2)
    if BITS <= 16:
        words = tl.join(words, words >> BITS).reshape(THREADS, 4) & ((1 << BITS) - 1)
    return words


@triton.jit
def _column():
    """[THREADS, 1]: the first of each thread's columns."""
    return tl.arange(0, THREADS)[:, None] // 4 * 4
