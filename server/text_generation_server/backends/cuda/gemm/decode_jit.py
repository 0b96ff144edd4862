"""Decodes the codes of one step of `layout.py`, in registers.

Every tensor here is [128 threads, 4 columns, ...], and every load gives each thread adjacent words.
Triton therefore keeps a thread's data in that thread, joins and reshapes cost nothing, and all
shifts and masks are constants. Loads are of 32-bit words, which it can prefetch asynchronously.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import codebook, layout

THREADS = tl.constexpr(layout.THREADS)
TILE_COLUMNS = tl.constexpr(layout.TILE_COLUMNS)
LINE_WORDS = tl.constexpr(layout.LINE_WORDS)
INT8_BIAS = tl.constexpr(codebook.INT8_BIAS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# As float16, `BASE_1024 | n` is 1024 + n, and `BASE_64 | n << 4` is 64 + n. That spares a
# conversion, which runs at a fraction of the rate at which weights arrive from memory.
BASE_1024 = tl.constexpr(0x6400)
BASE_64 = tl.constexpr(0x5400)
BOTH_HALVES = tl.constexpr(0x10001)


@triton.jit
def decode_values(words, zero, FORMAT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """[THREADS, 4, scales of a block, their rows]: what the codes at `words` stand for.

    Only integers have `zero` subtracted. The values are exact and float16, except that those of a
    table are rounded to `DTYPE`.
    """
    DECODER: tl.constexpr = FORMAT.decoder
    if DECODER.method == "integer":
        values = _integers(words, zero, BITS)
    elif DECODER.method == "e4m3":
        plane = _plane(words, 8)
        values = _halves(tl.join(e4m3_pairs(plane), e4m3_pairs(plane >> 8)))
    elif DECODER.method == "e2m1":
        pairs = _nibbles(_plane(words, 4), 4, 0)
        values = _halves(tl.join(_e2m1_pairs(pairs, 0), _e2m1_pairs(pairs, 4)))
    else:
        codes = _nibble_codes(words, BITS)
        values = _look_up(codes, DECODER.table, BITS)
        if DTYPE.is_fp32() and len(DECODER.remainders) > 0:
            values = values.to(DTYPE) + _look_up(codes, DECODER.remainders, BITS).to(DTYPE)
    return values.reshape(THREADS, 4, FORMAT.scales_per_block, 32 // FORMAT.scales_per_block)


@triton.jit
def _integers(words, zero, BITS: tl.constexpr):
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
    return _halves(tl.join(first, second)) - offsets[:, :, None, :, None]


@triton.jit
def e4m3_pairs(pairs):
    """The low byte of each half as a float16, times `E4M3_GAIN`.

    The shift aligns the exponent and the mantissa. The sum carries the sign through the bits that
    the exponent lacks, and the mask clears those again. Subnormals come out right as well.
    """
    return _merge((_merge(pairs, 0xFF, 0) << 7) + 0x4000 * BOTH_HALVES, 0xBF80, 0)


@triton.jit
def _e2m1_pairs(pairs, LOWEST_BIT: tl.constexpr):
    """A nibble of each half as a float16, times `E2M1_GAIN`, in the manner of `e4m3_pairs`."""
    aligned = _merge(pairs, 0xF << LOWEST_BIT, 0) << (9 - LOWEST_BIT)
    return _merge(aligned + 0x7000 * BOTH_HALVES, 0x8E00, 0)


@triton.jit
def _nibble_codes(words, BITS: tl.constexpr):
    """int32 [THREADS, 4, 4]: the codes of eight rows in each word, one in each nibble."""
    if BITS == 4:
        codes = _plane(words, 4)
    else:
        low = _plane(words, 2)
        codes = _interleave(low, low >> 2) & 0x33333333
        if BITS == 3:
            high = _plane(words + 2 * LINE_WORDS, 1)
            high = _interleave(_interleave(high << 2, high), _interleave(high << 1, high >> 1))
            codes = _merge(high, 0x4444, codes)
    return codes


@triton.jit
def _look_up(codes, TABLE: tl.constexpr, BITS: tl.constexpr):
    """float16 [THREADS, 4, 8, 2, 2]: each nibble's value in a `Decoder`'s table."""
    WORDS: tl.constexpr = (1 << BITS) // 4
    # A permute chooses among 8 bytes. Of 16, a third permute takes one of two such results.
    indices = codes & 0x77777777 if BITS == 4 else codes
    sides = _merge(codes >> 1, 0x4444, 0x3210 * BOTH_HALVES)
    indices, sides = _interleave(indices, indices >> 16), _interleave(sides, sides >> 16)
    low = _table_bytes(indices, sides, TABLE, 0, WORDS)
    if len(TABLE) == WORDS:
        high = _in_register((BASE_1024 >> 8) * 0x01010101)
    else:
        high = _table_bytes(indices, sides, TABLE, WORDS, WORDS)
    values = _halves(tl.join(_permute(low, high, 0x5140), _permute(low, high, 0x7362)))
    if len(TABLE) == WORDS:
        values -= 1024.0 + INT8_BIAS
    return values


@triton.jit
def _table_bytes(indices, sides, TABLE: tl.constexpr, FIRST: tl.constexpr, WORDS: tl.constexpr):
    found = _permute(_in_register(TABLE[FIRST]), TABLE[FIRST + (WORDS > 1)], indices)
    if WORDS == 4:
        upper = _permute(_in_register(TABLE[FIRST + 2]), TABLE[FIRST + 3], indices)
        found = _permute(found, upper, sides)
    return found


@triton.jit
def _in_register(WORD: tl.constexpr):
    """A permute takes one constant. The assembler would copy a second anew for each permute."""
    word = tl.full((), WORD, tl.int32)
    if not INTERPRETED:  # This adds a zero that seems to depend on the thread.
        CODE: tl.constexpr = (
            "{ .reg .b32 lower, higher; mov.b32 lower, %lanemask_lt; mov.b32 higher, %lanemask_gt;"
            "lop3.b32 $0, lower, higher, $1, 0xEA; }"
        )
        word = tl.inline_asm_elementwise(CODE, "=r,r", [word], tl.int32, True, 1)
    return word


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
    mask = tl.full((), MASK * BOTH_HALVES, tl.uint32).to(tl.int32)
    rest = tl.cast(rest, tl.int32)
    if INTERPRETED:
        merged = pairs & mask | rest
    else:  # The same in one instruction, which the assembler does not find with two constants.
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [pairs, mask, rest], tl.int32, True, 1
        )
    return merged


@triton.jit
def _permute(low, high, indices):
    """Four of the eight bytes of `low` and `high`, chosen by the low four nibbles of `indices`."""
    low, high, indices = tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(indices, tl.int32)
    if INTERPRETED:
        source = high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)
        chosen = 0
        for i in tl.static_range(4):
            chosen |= (source >> (8 * (indices >> (4 * i) & 7)) & 0xFF).to(tl.int32) << (8 * i)
    else:
        chosen = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, indices], tl.int32, True, 1
        )
    return chosen


@triton.jit
def _halves(pairs):
    """Each int32 as two float16, along a new last axis."""
    if INTERPRETED:
        low, high = as_float16(pairs), as_float16(pairs >> 16)
    else:  # Given the shift, LLVM would redo all the masking on each half.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.float16, tl.float16), True, 1
        )
    return tl.join(low, high)


@triton.jit
def as_float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
