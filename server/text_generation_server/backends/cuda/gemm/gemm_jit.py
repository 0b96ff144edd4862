"""The Triton kernels of the GEMM of packed weights.

A matrix arrives as the arguments from `words` to `SCALE_BITS`. The tuples have an entry for each
segment, and the loop over them is unrolled, so that each width gets straight-line code.

Triton compiles again when an integer becomes 1 or a multiple of 16, or a pointer's alignment
changes. `do_not_specialize` prevents that for whatever depends on the tokens or on the output.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm.weights_jit import (
    STEP_ROWS,
    accumulate,
    decode_step,
)


@triton.jit(do_not_specialize=["tokens", "output", "output_stride", "out_features", "steps"])
def gemm(
    x,
    tokens,
    output,
    output_stride,
    out_features,
    bias,
    partials,
    arrivals,
    steps,
    words,
    scales,
    units,
    zeros,
    counting,
    columns,
    stored_rows,
    segment_rows,
    BITS: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """The grid is (token tiles, column tiles, splits of the steps). `x` is in stored order.

    It computes the transpose: tensor cores take their left operand from registers, where the
    weights are decoded, and accept a narrow right one.
    """
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    is_token = (token < tokens)[None, :]
    first_column = tl.program_id(1) * COLUMNS
    split, splits = tl.program_id(2), tl.num_programs(2)
    # These three and the pointers count from the start of the current segment.
    start, stop, group = split * steps // splits, (split + 1) * steps // splits, 0
    row = tl.arange(0, STEP_ROWS)[:, None]
    inputs = token[None, :] * stored_rows + row

    total = tl.zeros((COLUMNS, TOKENS), tl.float32)
    for i in tl.static_range(len(BITS)):
        segment_steps = tl.cdiv(segment_rows[i], STEP_ROWS)
        step_words = 4 * BITS[i] * columns
        for step in range(tl.maximum(start, 0), tl.minimum(stop, segment_steps)):
            is_row = row < segment_rows[i] - step * STEP_ROWS
            block = tl.load(x + step * STEP_ROWS + inputs, mask=is_row & is_token, other=0.0)
            weights = decode_step(
                words + step * step_words,
                scales,
                units,
                zeros,
                counting,
                group + step * (STEP_ROWS // GROUP_ROWS[i]),
                first_column,
                columns,
                BITS[i],
                GROUP_ROWS[i],
                SCALE_BITS,
                COLUMNS,
                x.dtype.element_ty,
            )
            total = accumulate(total, weights, block)
        x += segment_rows[i]
        words += segment_steps * step_words
        group += segment_steps * (STEP_ROWS // GROUP_ROWS[i])
        start, stop = start - segment_steps, stop - segment_steps

    is_last = splits == 1
    if splits > 1:
        total, is_last = _add_splits(total, is_token, partials, arrivals, MAX_SPLITS)
    if is_last:
        column = first_column + tl.arange(0, COLUMNS)[:, None]
        if bias is not None:
            total += tl.load(bias + column, mask=column < out_features, other=0.0)
        places = output + token[None, :].to(tl.int64) * output_stride + column
        tl.store(places, total.to(output.dtype.element_ty), mask=is_token & (column < out_features))


@triton.jit
def _add_splits(total, is_token, partials, arrivals, MAX_SPLITS: tl.constexpr):
    """The sum over a tile's splits, and whether this program has it: the last to arrive does.

    It adds them in the order of the splits, so the result does not depend on which one that is.
    No program waits, and the tile's counter is left at zero for the next launch.
    """
    COLUMNS: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    splits = tl.num_programs(2)
    places = partials + tile * splits * (TOKENS * COLUMNS)
    places += tl.arange(0, TOKENS)[None, :] * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    tl.store(places + tl.program_id(2) * (TOKENS * COLUMNS), total, mask=is_token)

    tl.debug_barrier()  # All threads must have stored before one of them signals.
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") == splits - 1
    if is_last:
        tl.store(arrivals + tile, 0)
        total = tl.zeros_like(total)
        for split in tl.static_range(MAX_SPLITS):
            is_split = tl.full((1, 1), split, tl.int32) < splits
            # The load bypasses L1, which is not coherent between multiprocessors.
            total += tl.load(
                places + split * (TOKENS * COLUMNS),
                mask=is_token & is_split,
                other=0.0,
                cache_modifier=".cg",
            )
    return total, is_last


@triton.jit
def dequantize(
    dense,
    chunk_start,
    words,
    scales,
    units,
    zeros,
    counting,
    columns,
    stored_rows,
    segment_rows,
    BITS: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Columns from `chunk_start` on, as [columns, stored rows]. The grid is (steps, tiles)."""
    step, group = tl.program_id(0), 0
    tile_start = tl.program_id(1) * COLUMNS
    row = tl.arange(0, STEP_ROWS)[None, :]
    places = (tile_start + tl.arange(0, COLUMNS)[:, None]) * stored_rows + row
    for i in tl.static_range(len(BITS)):
        segment_steps = tl.cdiv(segment_rows[i], STEP_ROWS)
        step_words = 4 * BITS[i] * columns
        if (step >= 0) & (step < segment_steps):
            weights = decode_step(
                words + step * step_words,
                scales,
                units,
                zeros,
                counting,
                group + step * (STEP_ROWS // GROUP_ROWS[i]),
                chunk_start + tile_start,
                columns,
                BITS[i],
                GROUP_ROWS[i],
                SCALE_BITS,
                COLUMNS,
                dense.dtype.element_ty,
            )
            is_row = row < segment_rows[i] - step * STEP_ROWS
            tl.store(dense + step * STEP_ROWS + places, weights, mask=is_row)
        dense += segment_rows[i]
        words += segment_steps * step_words
        group += segment_steps * (STEP_ROWS // GROUP_ROWS[i])
        step -= segment_steps


@triton.jit(do_not_specialize=["x", "x_stride"])
def permute(x, x_stride, permutation, output, stored_rows, ROWS: tl.constexpr):
    """`x[:, permutation]`. The grid is (tokens, tiles).

    This is its own kernel because in `gemm` every column tile would repeat it, with loads that can
    be neither wide nor prefetched.
    """
    token = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_row = row < stored_rows
    source = tl.load(permutation + row, mask=is_row, other=0)
    tl.store(output + token * stored_rows + row, tl.load(x + token * x_stride + source), is_row)
