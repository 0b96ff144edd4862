"""The Triton kernels of the grouped GEMM, over the stacks of `stacked_weights.py`.

The grid is (token tiles, column tiles, matrices of an expert). It is sized for the worst routing,
and a program that finds no pairs or no matrix ends before it reads a weight. Like the plain GEMM,
these compute the transpose, and nothing that depends on the tokens causes a compilation.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server import weights
from text_generation_server.backends.cuda.gemm.weights_jit import (
    STEP_ROWS,
    accumulate,
    decode_step,
)

BLOCK_ROWS = tl.constexpr(weights.BLOCK_ROWS)
DENSE_STEP_ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["top_k", "matrix_rows", "output", "output_stride"])
def grouped_gemm_packed(
    x,
    x_stride,
    top_k,
    matrix_rows,
    output,
    output_stride,
    order,
    starts,
    table,
    counting,
    words,
    scales,
    units,
    zeros,
    columns,
    BITS: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The tuples have an element for each segment format. A matrix may have no rows of a format.

    Where each of an expert's matrices has its own permuted inputs, those are `matrix_rows` apart.
    """
    expert, pair, is_pair, has_pairs = _find_pairs(order, starts, EXPERTS, TOKENS)
    entry = table + (tl.program_id(2) * EXPERTS + expert) * (2 + 4 * len(BITS))
    first_column = tl.program_id(1) * COLUMNS
    if has_pairs & (first_column < tl.load(entry + 1)):
        row = tl.arange(0, STEP_ROWS)[:, None]
        inputs = x + (tl.program_id(2) * matrix_rows + pair // top_k) * x_stride + row
        total = tl.zeros((COLUMNS, TOKENS), tl.float32)
        for i in tl.static_range(len(BITS)):
            segment = entry + 2 + 4 * i
            first_row = tl.load(segment).to(tl.int32) * BLOCK_ROWS
            rows = tl.load(segment + 1).to(tl.int32) * BLOCK_ROWS
            first_line, first_group = tl.load(segment + 2), tl.load(segment + 3)
            for step in range(tl.cdiv(rows, STEP_ROWS)):
                is_input = (row < rows - step * STEP_ROWS) & is_pair
                block = tl.load(inputs + first_row + step * STEP_ROWS, is_input, other=0.0)
                weights = decode_step(
                    words + (first_line + step * BITS[i]) * 4 * columns,
                    scales,
                    units,
                    zeros,
                    counting,
                    first_group + step * (STEP_ROWS // GROUP_ROWS[i]),
                    first_column,
                    columns,
                    BITS[i],
                    GROUP_ROWS[i],
                    SCALE_BITS,
                    COLUMNS,
                    x.dtype.element_ty,
                )
                total = accumulate(total, weights, block)
        _write(total, output + pair * output_stride, is_pair, entry, ACCUMULATES)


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
    expert, pair, is_pair, has_pairs = _find_pairs(order, starts, EXPERTS, TOKENS)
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
            total = accumulate(total, tile, block)
        _write(total, output + pair * output_stride, is_pair, entry, ACCUMULATES)


@triton.jit
def _find_pairs(order, starts, EXPERTS: tl.constexpr, TOKENS: tl.constexpr):
    """This program's expert, its [1, TOKENS] pairs, which of them are real, and whether any is.

    The experts' pairs are cut into tiles in turn, and the grid's first axis counts those.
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
    first, end = tl.load(starts + expert) + tile * TOKENS, tl.load(starts + expert + 1)
    place = first + tl.arange(0, TOKENS)[None, :]
    return expert, tl.load(order + place, place < end, other=0), place < end, first < end


@triton.jit
def _write(total, rows, is_pair, entry, ACCUMULATES: tl.constexpr):
    column = tl.program_id(1) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    places, inside = rows + tl.load(entry) + column, is_pair & (column < tl.load(entry + 1))
    if ACCUMULATES:
        total += tl.load(places, inside, other=0.0)
    tl.store(places, total.to(rows.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["top_k", "expert_ids"])
def permute_pairs(
    x,
    x_stride,
    top_k,
    expert_ids,
    permutations,
    output,
    stored_rows,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Permutes each pair's input for each matrix of its expert. Grid: (pairs, tiles, matrices)."""
    pair, matrix = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    expert = tl.minimum(tl.load(expert_ids + pair), EXPERTS - 1)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_row = row < stored_rows
    permutation = permutations + (matrix * EXPERTS + expert) * stored_rows
    source = tl.load(permutation + row, is_row, other=0)
    values = tl.load(x + pair // top_k * x_stride + source)
    tl.store(output + (matrix * tl.num_programs(0) + pair) * stored_rows + row, values, is_row)
