"""Multiplies one tile of a `Stack` by a few tokens. The plain and the grouped GEMM share this.

A float16 operand goes through the tensor cores. That computes the transpose, since they take their
left operand from registers, where the weights are decoded, and accept a narrow right one.

A float32 operand goes through a matrix-vector loop of plain multiply-adds. It has no `tl.dot`,
which without tensor cores would send every weight through shared memory.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import layout
from text_generation_server.backends.cuda.gemm.decode_jit import (
    INTERPRETED,
    LINE_WORDS,
    THREADS,
    TILE_COLUMNS,
    decode_values,
)
from text_generation_server.backends.cuda.gemm.scales_jit import (
    decode_scales,
    decode_zeros,
    load_floats,
    table_row,
)
from text_generation_server.backends.cuda.gemm.stack import Field

WARPS = tl.constexpr(layout.THREADS // 32)
STEP_ROWS = tl.constexpr(layout.STEP_ROWS)
FIRST_LINE = tl.constexpr(Field.FIRST_LINE.value)
FIRST_GROUP = tl.constexpr(Field.FIRST_GROUP.value)
FIRST_UNIT = tl.constexpr(Field.FIRST_UNIT.value)
INDEX = tl.constexpr(Field.INDEX.value)
GROUP_SHIFT = tl.constexpr(Field.GROUP_SHIFT.value)
UNIT_SHIFT = tl.constexpr(Field.UNIT_SHIFT.value)
FIRST_COLUMN = tl.constexpr(Field.FIRST_COLUMN.value)
COLUMNS = tl.constexpr(Field.COLUMNS.value)
STEPS = tl.constexpr(Field.STEPS.value)


@triton.jit
def multiply_tile(
    inputs,
    is_token,
    entry,
    start,
    stop,
    words,
    scales,
    units,
    zeros,
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
):
    """float32 [tokens, TILE_COLUMNS]: the sum over steps `start` to `stop` of the tile at `entry`.

    `inputs` points to each token's row of the operand, or to any row if it is only padding.
    `STAGES` has the pipeline's depth for each width. The sum still lacks the columns' factors.
    """
    TOKENS: tl.constexpr = inputs.shape[0]
    WIDTHS: tl.constexpr = FORMAT.widths
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    ON_TENSOR_CORES: tl.constexpr = DTYPE.is_fp16()
    line = tl.load(entry + FIRST_LINE)
    first_group, group_shift = tl.load(entry + FIRST_GROUP), tl.load(entry + GROUP_SHIFT)
    first_unit, unit_shift = tl.load(entry + FIRST_UNIT), tl.load(entry + UNIT_SHIFT)
    # These are loaded together, so that their latencies overlap.
    counts = ()
    for i in tl.static_range(len(WIDTHS)):
        counts = counts + (tl.load(entry + STEPS + i),)  # noqa: RUF005 (Triton cannot unpack.)

    if ON_TENSOR_CORES:
        total = tl.zeros((WARPS, 32, TOKENS), tl.float32)
    else:
        total = tl.zeros((TOKENS, THREADS, 4), tl.float32)
    first = 0
    for i in tl.static_range(len(WIDTHS)):
        begin, end = tl.maximum(start, first), tl.minimum(stop, first + counts[i])
        if begin < end:  # An empty loop would still run the start of its pipeline.
            lines = words + (line - first * WIDTHS[i]).to(tl.int64) * LINE_WORDS
            for step in tl.range(begin, end, num_stages=STAGES[WIDTHS[i]]):
                group = table_row(step, first_group, group_shift)
                unit = table_row(step, first_unit, unit_shift)
                zero, own = decode_zeros(zeros, group, WIDTHS[i]), step * (WIDTHS[i] * LINE_WORDS)
                values = decode_values(lines + own, zero, FORMAT, WIDTHS[i], DTYPE)
                scale, offset = decode_scales(scales, units, group, unit, FORMAT)
                if FORMAT.has_offsets:
                    # Centred on zero, the two terms of a weight no longer cancel when rounded.
                    offset = offset.to(tl.float32) + scale.to(tl.float32) * (1 << (WIDTHS[i] - 1))
                x = inputs + step * STEP_ROWS
                if ON_TENSOR_CORES:
                    weights = _weights(values, scale, offset, FORMAT, DTYPE)
                    total = tensor_core_step(total, weights, x, is_token)
                else:
                    total = _multiply_add_step(total, values, scale, offset, x, FORMAT)
        line += counts[i] * WIDTHS[i]
        first += counts[i]

    if ON_TENSOR_CORES:
        by_token = total.reshape(WARPS, 4, 8, TOKENS).permute(3, 0, 2, 1)
    else:
        by_token = tl.sum(total.reshape(TOKENS, 32, 4, 4), axis=2)
    return by_token.reshape(TOKENS, TILE_COLUMNS)


@triton.jit
def dequantize_step(
    entry, step, lines, scales, units, zeros, factors, FORMAT: tl.constexpr, BITS: tl.constexpr
):
    """float32 [THREADS, 4, 32 rows]: the weights of one step, whose codes are at `lines`."""
    group = table_row(step, tl.load(entry + FIRST_GROUP), tl.load(entry + GROUP_SHIFT))
    unit = table_row(step, tl.load(entry + FIRST_UNIT), tl.load(entry + UNIT_SHIFT))
    zero = tl.zeros((1, 1), tl.float16) if FORMAT.has_offsets else decode_zeros(zeros, group, BITS)
    values = decode_values(lines, zero, FORMAT, BITS, tl.float32)
    scale, offset = decode_scales(scales, units, group, unit, FORMAT)
    if factors is not None:
        row = table_row(0, tl.load(entry + INDEX), 2)
        factor = load_floats(factors, row, "float32")[:, :, None]
        scale, offset = scale * factor, offset * factor
    return _weights(values, scale, offset, FORMAT, tl.float32).reshape(THREADS, 4, 32)


@triton.jit
def _weights(values, scale, offset, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """In float16, a scale that it cannot hold is rounded before the weight is."""
    weights = values.to(DTYPE) * scale.to(DTYPE)[:, :, :, None]
    if FORMAT.has_offsets:
        weights += offset.to(DTYPE)[:, :, :, None]
    return weights


@triton.jit
def tensor_core_step(total, weights, x, is_token):
    """The weights are arranged so that none of them leaves its thread.

    Of a warp's left operand, thread `4 * g + t` holds rows g, g + 8, g + 16 and g + 24, which are
    its four columns, and in them every fourth pair of entries, from pair t on.

    The dot is batched by warp. That keeps Triton from splitting the tokens among warps, which would
    all need the same weights. On Hopper it also selects `mma` in place of `wgmma`, which the
    assembler serializes when the weights come from registers.
    """
    if not INTERPRETED:
        # On seeing the joins that made the weights, some versions of Triton deal runs of four and
        # not pairs. It cannot look through this move, which the assembler then drops.
        weights = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [weights], tl.float16, False, 2
        )
    weights = weights.reshape(WARPS, 8, 4, 4, 16, 2).permute(0, 3, 1, 4, 2, 5)
    block = tl.load(x[None, :] + tl.arange(0, STEP_ROWS)[:, None], is_token[None, :], other=0.0)
    block = block[None].broadcast_to(WARPS, STEP_ROWS, x.shape[0])
    return tl.dot(weights.reshape(WARPS, 32, STEP_ROWS), block, total)


@triton.jit
def _multiply_add_step(total, values, scale, offset, x, FORMAT: tl.constexpr):
    """Each thread sums its own block, and scales the sum. An offset multiplies the inputs' sum."""
    block = load_own_inputs(x).reshape(x.shape[0], THREADS, 1, values.shape[2], values.shape[3])
    terms = tl.sum(values.to(tl.float32)[None] * block, axis=4) * scale.to(tl.float32)[None]
    if FORMAT.has_offsets:
        terms += tl.sum(block, axis=4) * offset[None]
    return total + tl.sum(terms, axis=3)


@triton.jit
def load_own_inputs(x):
    """[tokens, THREADS, 16 pairs, 2]: the inputs of each thread's block in one step.

    The load is flat, as [tokens, 16 pairs, THREADS, 2], so that each thread reads its own pairs.
    """
    place = tl.arange(0, 32 * THREADS)
    rows = tl.max_contiguous(place // (2 * THREADS) * 8 + place % 8, 2)
    block = tl.load(x[:, None] + rows[None, :])
    return block.reshape(x.shape[0], 16, THREADS, 2).permute(0, 2, 1, 3)


@triton.jit
def times_factors(total, factors, entry):
    if factors is not None:
        places = tl.load(entry + INDEX) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        total *= tl.load(factors + places).to(tl.float32, bitcast=True)
    return total


@triton.jit
def output_columns(entry):
    """[1, TILE_COLUMNS]: the tile's columns in the output, and which of them are not padding."""
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    return tl.load(entry + FIRST_COLUMN) + column, column < tl.load(entry + COLUMNS)


@triton.jit
def store_output(output, places, total, inside, is_wide):
    """With `is_wide`, `output` really points to float32. One binary thus serves both types."""
    if is_wide != 0:
        tl.store(output.to(tl.pointer_type(tl.float32)) + places, total, inside)
    else:
        tl.store(output + places, total, inside)
