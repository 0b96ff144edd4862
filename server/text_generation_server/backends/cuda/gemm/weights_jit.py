"""Decodes and multiplies one step of `layout.py`, in registers.

Every load is of 32-bit words, which Triton can prefetch asynchronously however small the tile is.
Between the loads and the result there are only elementwise operations and reshapes, so each thread
decodes exactly the weights that it then hands to the tensor cores. Triton arranges that only if
every operand is a load or a constant, and otherwise sends the decoded tile through shared memory.
That is why shifts are loaded from `counting`, which holds 0 to 31, and not taken from `tl.arange`.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import layout

STEP_ROWS = tl.constexpr(layout.STEP_ROWS)
UNIT_COLUMNS = tl.constexpr(layout.UNIT_COLUMNS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# As float16, `BIASED | n` is 1024 + n. That spares a conversion, which runs at a fraction of the
# rate at which weights arrive from memory.
BIASED = tl.constexpr(0x6400)
BOTH_HALVES = tl.constexpr(0x10001)


@triton.jit
def decode_step(
    words,
    scales,
    units,
    zeros,
    counting,
    first_group,
    first_column,
    columns,
    BITS: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """[COLUMNS, STEP_ROWS] weights of the step that starts at `words`, each rounded once."""
    GROUPS: tl.constexpr = STEP_ROWS // GROUP_ROWS
    LOW_BITS: tl.constexpr = 2 if BITS < 4 else 4 if BITS < 8 else 8
    pairs = _biased(_plane(words, counting, first_column, columns, LOW_BITS, COLUMNS), LOW_BITS)
    if BITS > LOW_BITS:
        words += 4 * LOW_BITS * columns
        high = _plane(words, counting, first_column, columns, BITS - LOW_BITS, COLUMNS)
        pairs |= (high << LOW_BITS) & (((1 << BITS) - (1 << LOW_BITS)) * BOTH_HALVES)
    values = _halves(pairs).reshape(COLUMNS, GROUPS, GROUP_ROWS)

    groups = first_group + tl.arange(0, GROUPS)
    if zeros is None:
        values -= 1024.0 + (1 << (BITS - 1))
    else:
        zero = _fields(zeros, counting, groups, first_column, columns, 8, COLUMNS)
        values -= _as_float16(zero | BIASED)[:, :, None]

    scale = _scales(scales, units, counting, groups, first_column, columns, SCALE_BITS, COLUMNS)
    if not DTYPE.is_fp16():
        scale = scale.to(tl.float32)
    return (values.to(scale.dtype) * scale[:, :, None]).to(DTYPE).reshape(COLUMNS, STEP_ROWS)


@triton.jit
def accumulate(total, weights, block):
    """`total + weights @ block`."""
    if INTERPRETED:  # The interpreter would multiply bfloat16's bits as integers.
        weights, block = weights.to(tl.float32), block.to(tl.float32)
    return tl.dot(weights, block, total, input_precision="ieee")


@triton.jit
def _plane(words, counting, first_column, columns, BITS: tl.constexpr, COLUMNS: tl.constexpr):
    """int32 [COLUMNS, STEP_ROWS / 2], with a row's value in the lowest bits of each half."""
    places = 4 * (tl.arange(0, BITS)[:, None] * columns + first_column)
    packed = tl.load(words + places + tl.arange(0, 4 * COLUMNS)[None, :])
    packed = packed.reshape(BITS, COLUMNS, 4).permute(1, 0, 2).reshape(COLUMNS, 4 * BITS)
    shifts = tl.load(counting + tl.arange(0, 16 // BITS) * BITS)
    return (packed[:, None, :] >> shifts[None, :, None]).reshape(COLUMNS, STEP_ROWS // 2)


@triton.jit
def _biased(pairs, BITS: tl.constexpr):
    """The lowest `BITS` of each half, over `BIASED`."""
    mask = tl.full(pairs.shape, ((1 << BITS) - 1) * BOTH_HALVES, tl.int32)
    bias = tl.full(pairs.shape, BIASED * BOTH_HALVES, tl.int32)
    if INTERPRETED:
        biased = pairs & mask | bias
    else:  # The same in one instruction, which the assembler does not find with two constants.
        biased = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [pairs, mask, bias], tl.int32, True, 1
        )
    return biased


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
def _scales(
    scales,
    units,
    counting,
    groups,
    first_column,
    columns,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """[COLUMNS, groups], float32 if stored so and otherwise float16."""
    fields = _fields(scales, counting, groups, first_column, columns, BITS, COLUMNS)
    if BITS == 32:
        scale = fields.to(tl.float32, bitcast=True)
    elif BITS == 16:
        scale = _as_float16(fields)
    else:
        unit = _table(units, groups, first_column, columns, UNIT_COLUMNS, COLUMNS).to(tl.float16)
        root = _as_float16(fields | BIASED) - 1023.0
        root = root.reshape(COLUMNS // UNIT_COLUMNS, UNIT_COLUMNS, groups.shape[0])
        scale = (root * root * unit[:, None, :]).reshape(COLUMNS, groups.shape[0])
    return scale


@triton.jit
def _fields(
    table, counting, groups, first_column, columns, BITS: tl.constexpr, COLUMNS: tl.constexpr
):
    """int32 [COLUMNS, groups], from a table that has `BITS` for each column."""
    fields = _table(table, groups, first_column, columns, 32 // BITS, COLUMNS)
    if BITS < 32:
        shifts = tl.load(counting + tl.arange(0, 32 // BITS) * BITS)
        fields = (fields[:, None, :] >> shifts[None, :, None]) & ((1 << BITS) - 1)
        fields = fields.reshape(COLUMNS, groups.shape[0])
    return fields


@triton.jit
def _table(table, groups, first_column, columns, SHARED: tl.constexpr, COLUMNS: tl.constexpr):
    """[COLUMNS / SHARED, groups], from a table that has one entry for `SHARED` columns."""
    entries = first_column // SHARED + tl.arange(0, COLUMNS // SHARED)
    return tl.load(table + groups[None, :] * (columns // SHARED) + entries[:, None])


@triton.jit
def _as_float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
