"""Decodes one step of `layout.py`, in registers.

Every tensor here is [128 threads, 4 columns, ...], and every load gives each thread adjacent words.
Triton therefore keeps a thread's data in that thread, joins and reshapes cost nothing, and all
shifts and masks are constants. Loads are of 32-bit words, which it can prefetch asynchronously.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import layout

THREADS = tl.constexpr(layout.THREADS)
TILE_COLUMNS = tl.constexpr(layout.TILE_COLUMNS)
LINE_WORDS = tl.constexpr(layout.LINE_WORDS)
UNIT_COLUMNS = tl.constexpr(layout.UNIT_COLUMNS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# As float16, `BASE_1024 | n` is 1024 + n, and `BASE_64 | n << 4` is 64 + n. That spares a
# conversion, which runs at a fraction of the rate at which weights arrive from memory.
BASE_1024 = tl.constexpr(0x6400)
BASE_64 = tl.constexpr(0x5400)
BOTH_HALVES = tl.constexpr(0x10001)


@triton.jit
def group_of(step, first_group, group_shift):
    """[THREADS, 1]: the row of the tables that each thread's block uses."""
    block = 4 * step + tl.arange(0, THREADS)[:, None] % 4
    return (first_group + (block >> group_shift)).to(tl.int64)


@triton.jit
def decode_values(words, zeros, group, BITS: tl.constexpr):
    """float16 [THREADS, 4, 32 rows]: the step at `words`, less its zero points. This is exact."""
    if zeros is None:
        zero = tl.full((1, 1), 1 << (BITS - 1), tl.float16)
    else:
        zero = _as_float16(_fields(zeros, group, 8) | BASE_1024) - 1024.0

    if BITS == 8:
        low = _plane(words, 8)
        first = _merge(low, 0xFF, BASE_1024 * BOTH_HALVES)
        second = _merge(low >> 8, 0xFF, BASE_1024 * BOTH_HALVES)
    else:
        LOW_BITS: tl.constexpr = 2 if BITS < 4 else 4
        LOW_MASK: tl.constexpr = (1 << LOW_BITS) - 1
        low = _nibbles(_plane(words, LOW_BITS), LOW_BITS, 0)
        first = _merge(low, LOW_MASK, BASE_1024 * BOTH_HALVES)
        second = _merge(low, LOW_MASK << 4, BASE_64 * BOTH_HALVES)
        if BITS > LOW_BITS:
            HIGH_MASK: tl.constexpr = (1 << BITS) - 1 - LOW_MASK
            high = _plane(words + LOW_BITS * LINE_WORDS, BITS - LOW_BITS)
            high = _nibbles(high, BITS - LOW_BITS, LOW_BITS)
            first, second = _merge(high, HIGH_MASK, first), _merge(high, HIGH_MASK << 4, second)
    offsets = tl.join(zero + 1024.0, zero + (1024.0 if BITS == 8 else 64.0))
    values = _halves(tl.join(first, second)) - offsets[:, :, None, :, None]
    return values.reshape(THREADS, 4, 32)


@triton.jit
def decode_scales(scales, units, group, BITS: tl.constexpr):
    """[THREADS, 4], float32 if stored so and otherwise float16."""
    fields = _fields(scales, group, BITS)
    if BITS == 32:
        scale = fields.to(tl.float32, bitcast=True)
    elif BITS == 16:
        scale = _as_float16(fields)
    else:
        unit = tl.load(units + group * (TILE_COLUMNS // UNIT_COLUMNS) + _column() // UNIT_COLUMNS)
        root = _as_float16(fields | BASE_1024) - 1023.0
        scale = root * root * unit.to(tl.float16)
    return scale


@triton.jit
def _plane(words, BITS: tl.constexpr):
    """int32 [THREADS, 4, BITS]: a thread's word of each column, in each line."""
    lines = tl.load(words + tl.arange(0, BITS * LINE_WORDS))
    return lines.reshape(BITS, THREADS, 4).permute(1, 2, 0)


@triton.jit
def _nibbles(plane, BITS: tl.constexpr, LOWEST_BIT: tl.constexpr):
    """int32 [THREADS, 4, 8]. Each half has one row at `LOWEST_BIT`, and one a nibble above it."""
    shifted = _interleave(plane << LOWEST_BIT, plane >> (8 - LOWEST_BIT))
    if BITS <= 2:
        shifted = _interleave(shifted, shifted >> 2)
    if BITS == 1:
        shifted = _interleave(shifted, shifted >> 1)
    return shifted


@triton.jit
def _interleave(even, odd):
    return tl.join(even, odd).reshape(THREADS, 4, 2 * even.shape[2])


@triton.jit
def _merge(pairs, MASK: tl.constexpr, rest):
    """The bits of `MASK` in each half of `pairs`, and those of `rest`."""
    mask = tl.full((1, 1, 1), MASK * BOTH_HALVES, tl.int32)
    if INTERPRETED:
        merged = pairs & mask | rest
    else:  # The same in one instruction, which the assembler does not find with two constants.
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [pairs, mask, rest], tl.int32, True, 1
        )
    return merged


@triton.jit
def _halves(pairs):
    """Each int32 as two float16, along a new last axis."""
    if INTERPRETED:
        low, high = _as_float16(pairs), _as_float16(pairs >> 16)
    else:  # Given the shift, LLVM would redo all the masking on each half.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.float16, tl.float16), True, 1
        )
    return tl.join(low, high)


@triton.jit
def _fields(table, group, BITS: tl.constexpr):
    """int32 [THREADS, 4], from a table that has `BITS` for each column."""
    WORDS: tl.constexpr = (4 * BITS + 31) // 32
    first_bit = _column() * BITS
    row = table + group * (TILE_COLUMNS * BITS // 32)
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


@triton.jit
def _as_float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
