"""The Triton kernels of the grouped GEMM, over the stacks of `stacked_weights.py`.

The grid's first axis counts tiles of pairs. It is sized for the worst routing, and a program that
finds no pairs or no matrix ends before it reads a weight. Like the plain GEMM, these compute the
transpose, and nothing that depends on the tokens causes a compilation.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import tile_jit
from text_generation_server.backends.cuda.gemm.decode_jit import INTERPRETED
from text_generation_server.backends.cuda.operand_jit import gather_row

DENSE_STEP_ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["pairs", "output", "output_stride", "is_wide"])
def grouped_gemm_packed(
    x,
    x_scales,
    rows,
    pairs,
    output,
    output_stride,
    is_wide,
    order,
    starts,
    table,
    words,
    scales,
    units,
    zeros,
    factors,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The grid's second axis counts an expert's tiles of columns. `x` is [orders, pairs, rows]."""
    expert, ranks, is_pair, has_pairs = find_pairs(starts, EXPERTS, TOKENS)
    ORDER: tl.constexpr = tile_jit.STEPS + len(FORMAT.widths)
    entry = table + (tl.program_id(1) * EXPERTS + expert) * (ORDER + 1)
    if has_pairs & (tl.load(entry + tile_jit.COLUMNS) > 0):
        first_row = tl.load(entry + ORDER) * pairs
        total = tile_jit.multiply_tile(
            x + (first_row + tl.load(order + ranks, is_pair, other=0)) * rows,
            is_pair,
            entry,
            0,
            rows // tile_jit.STEP_ROWS,
            words,
            scales,
            units,
            zeros,
            FORMAT,
            STAGES,
        )
        # Unless the pairs are found again, their addresses take registers throughout the loop.
        _, ranks, is_pair, _ = find_pairs(starts, EXPERTS, TOKENS, AGAIN=True)
        pair = tl.load(order + ranks, is_pair, other=0)
        total = tile_jit.times_factors(total, factors, entry)
        if x_scales is not None:
            total *= tl.load(x_scales + first_row + pair)[:, None]
        column, is_column = tile_jit.output_columns(entry)
        places = pair[:, None] * output_stride + column
        inside = is_pair[:, None] & is_column
        if ACCUMULATES:
            total += tl.load(output.to(tl.pointer_type(tl.float32)) + places, inside, other=0.0)
        tile_jit.store_output(output, places, total, inside, is_wide)


@triton.jit(do_not_specialize=["top_k", "output", "output_stride"])
def grouped_gemm_dense(
    x,
    x_stride,
    top_k,
    output,
    output_stride,
    order,
    starts,
    table,
    weights,
    MULTIPLE: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid's other axes count tiles of columns, and an expert's matrices."""
    expert, ranks, is_pair, has_pairs = find_pairs(starts, EXPERTS, TOKENS)
    pair, is_pair = tl.load(order + ranks, is_pair, other=0)[None, :], is_pair[None, :]
    entry = table + (tl.program_id(2) * EXPERTS + expert) * 5
    first_column, columns = tl.program_id(1) * COLUMNS, tl.load(entry + 1)
    if has_pairs & (first_column < columns):
        rows = tl.load(entry + 4).to(tl.int32) * MULTIPLE
        row = tl.arange(0, DENSE_STEP_ROWS)
        column = first_column + tl.arange(0, COLUMNS)[:, None]
        own = weights + tl.load(entry + 2) * MULTIPLE + column.to(tl.int64) * rows + row[None, :]
        inputs = x + pair // top_k * x_stride + tl.load(entry + 3) * MULTIPLE + row[:, None]
        total = tl.zeros((COLUMNS, TOKENS), tl.float32)
        for step in range(tl.cdiv(rows, DENSE_STEP_ROWS)):
            first_row = step * DENSE_STEP_ROWS
            is_row = row < rows - first_row
            block = tl.load(inputs + first_row, is_row[:, None] & is_pair, other=0.0)
            tile = tl.load(own + first_row, is_row[None, :] & (column < columns), other=0.0)
            if INTERPRETED:  # The interpreter would multiply bfloat16's bits as integers.
                tile, block = tile.to(tl.float32), block.to(tl.float32)
            total = tl.dot(tile, block, total, input_precision="ieee")
        places = output + pair * output_stride + tl.load(entry) + column
        inside = is_pair & (column < columns)
        if ACCUMULATES:
            total += tl.load(places, inside, other=0.0)
        tl.store(places, total, inside)


@triton.jit
def find_pairs(starts, EXPERTS: tl.constexpr, TOKENS: tl.constexpr, AGAIN: tl.constexpr = False):
    """This program's expert, its pairs' places in `order`, which are real, and whether any is.

    The experts' pairs are cut into tiles in turn, and the grid's first axis counts those. `AGAIN`
    keeps the compiler from reusing an earlier call's result.
    """
    PADDED: tl.constexpr = triton.next_power_of_2(EXPERTS)
    experts = tl.arange(0, PADDED)
    is_expert = experts < EXPERTS
    ends = tl.load(starts + experts + 1, is_expert, other=0)
    tiles = tl.cdiv(ends - tl.load(starts + experts, is_expert, other=0), TOKENS)
    # A program beyond the last tile falls to the last expert, past the end of its pairs.
    is_earlier = (tl.cumsum(tiles, 0) <= tl.program_id(0)) & (experts < EXPERTS - 1)
    expert = tl.sum(is_earlier.to(tl.int32))
    tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))
    first = tl.load(starts + expert, volatile=AGAIN) + tile * TOKENS
    end = tl.load(starts + expert + 1)
    ranks = first + tl.arange(0, TOKENS)
    return expert, ranks, ranks < end, first < end


@triton.jit(do_not_specialize=["top_k", "expert_ids"])
def write_operands(
    x,
    width,
    top_k,
    expert_ids,
    orders,
    rows,
    values,
    scales,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Writes each pair's input in each order of its expert. The grid is (pairs, orders)."""
    pair, index = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    expert = tl.minimum(tl.load(expert_ids + pair), EXPERTS - 1)
    order, row = orders + (index * EXPERTS + expert) * rows, index * tl.num_programs(0) + pair
    gather_row(x + pair // top_k * width, width, order, rows, values, scales, row, TILE)
