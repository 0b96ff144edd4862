"""The Triton kernels of the GEMM of packed weights.

A `Stack` arrives as the arguments from `words` to `FORMAT`, with its `table` of tiles.

Triton compiles again when an integer becomes 1 or a multiple of 16, or a pointer's alignment
changes. `do_not_specialize` prevents that for whatever depends on the tokens or on the matrix.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm.decode_jit import LINE_WORDS, TILE_COLUMNS
from text_generation_server.backends.cuda.gemm.tile_jit import (
    FIRST_LINE,
    STEP_ROWS,
    STEPS,
    dequantize_step,
    multiply_tile,
    output_columns,
    store_output,
    times_factors,
)
from text_generation_server.backends.cuda.operand_jit import gather_row


@triton.jit(do_not_specialize=["tokens", "output", "output_stride", "is_wide", "tiles", "steps"])
def gemm(
    x,
    x_scales,
    tokens,
    output,
    output_stride,
    is_wide,
    bias,
    partials,
    arrivals,
    table,
    tiles,
    steps,
    words,
    scales,
    units,
    zeros,
    factors,
    FORMAT: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The grid is (stripes, token tiles), and has no more stripes than the tiles have steps.

    The steps of all tiles, in turn, are cut into equal stripes (stream-K), so every program has the
    same work whatever the shape.
    """
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    is_token = token < tokens
    stripe, stripes, all_steps = tl.program_id(0), tl.num_programs(0), tiles * steps
    start, stop = stripe * all_steps // stripes, (stripe + 1) * all_steps // stripes
    for tile in tl.range(start // steps, tl.cdiv(stop, steps), num_stages=1, disable_licm=True):
        entry, first_step = table + tile * (STEPS + len(FORMAT.widths)), tile * steps
        total = multiply_tile(
            x + tl.minimum(token, tokens - 1) * steps * STEP_ROWS,
            is_token,
            entry,
            start - first_step,
            stop - first_step,
            words,
            scales,
            units,
            zeros,
            FORMAT,
            STAGES,
        )
        first_stripe = ((first_step + 1) * stripes - 1) // all_steps
        last_stripe = ((first_step + steps) * stripes - 1) // all_steps
        is_whole = first_stripe == last_stripe
        if not is_whole:
            total, is_whole = _add_stripes(
                total, is_token[:, None], partials, arrivals, first_stripe, last_stripe
            )
        if is_whole:
            column, is_column = output_columns(entry)
            total = times_factors(total, factors, entry)
            if x_scales is not None:
                total *= tl.load(x_scales + token, is_token, other=0.0)[:, None]
            total += tl.load(bias + column, is_column, other=0.0)
            places = token[:, None] * output_stride + column
            store_output(output, places, total, is_token[:, None] & is_column, is_wide)


@triton.jit
def _add_stripes(total, is_token, partials, arrivals, first, last):
    """The sum over a tile's stripes, and whether this program has it: the last to arrive does.

    It adds them in order, so the result does not depend on which one that is. No program waits, and
    the counter is left at zero for the next launch. A stripe shares at most two tiles, one that it
    begins and one that another began, so it has two places in `partials`.
    """
    TOKENS: tl.constexpr = total.shape[0]
    SIZE: tl.constexpr = TOKENS * TILE_COLUMNS
    # This many stripes' loads are in flight at once, in up to 64 registers.
    UNROLLED: tl.constexpr = min(64 // TOKENS, 8)
    stripe, programs_before = tl.program_id(0), tl.program_id(1) * tl.num_programs(0)
    places = partials + 2 * SIZE * programs_before
    places += tl.arange(0, TOKENS)[:, None] * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    tl.store(places + (2 * stripe + (stripe == first)) * SIZE, total, is_token)

    tl.debug_barrier()  # All threads must have stored before one of them signals.
    counter = arrivals + programs_before + first
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == last - first
    if is_last:
        tl.store(counter, 0)
        total = tl.zeros_like(total)
        for some in tl.range(first, last + 1, UNROLLED, num_stages=1):
            for i in tl.static_range(UNROLLED):
                other = some + i
                # The load bypasses L1, which is not coherent between multiprocessors.
                total += tl.load(
                    places + (2 * other + (other == first)) * SIZE,
                    is_token & (tl.full((1, 1), i, tl.int32) <= last - some),
                    other=0.0,
                    cache_modifier=".cg",
                )
    return total, is_last


@triton.jit(do_not_specialize=["first_tile"])
def dequantize(
    dense,
    table,
    first_tile,
    words,
    scales,
    units,
    zeros,
    factors,
    FORMAT: tl.constexpr,
):
    """The tiles from `first_tile` on as [columns, rows], with the rows in the operand's order.

    The grid is (steps, tiles). Each weight is rounded once.
    """
    step, tile = tl.program_id(0), tl.program_id(1)
    entry = table + (first_tile + tile) * (STEPS + len(FORMAT.widths))
    column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
    places = dense + (column * tl.num_programs(0) + step) * STEP_ROWS
    places += tl.arange(0, STEP_ROWS)[None, :]

    line, own_step = tl.load(entry + FIRST_LINE), step
    for i in tl.static_range(len(FORMAT.widths)):
        count = tl.load(entry + STEPS + i)
        if (own_step >= 0) & (own_step < count):
            lines = words + (line + own_step * FORMAT.widths[i]).to(tl.int64) * LINE_WORDS
            weights = dequantize_step(
                entry, step, lines, scales, units, zeros, factors, FORMAT, FORMAT.widths[i]
            )
            weights = weights.to(dense.dtype.element_ty)
            weights = weights.reshape(32, 4, 4, 16, 2).permute(0, 2, 3, 1, 4)
            tl.store(places, weights.reshape(TILE_COLUMNS, STEP_ROWS))
        line += count * FORMAT.widths[i]
        own_step -= count


@triton.jit(do_not_specialize=["x", "x_stride", "width"])
def write_operand(x, x_stride, width, order, rows, values, scales, TILE: tl.constexpr):
    """The grid is the tokens. This serves an input whose producer cannot write the operand.

    It is not part of `gemm`, where every tile would repeat it, with loads that can be neither wide
    nor prefetched.
    """
    token = tl.program_id(0).to(tl.int64)
    gather_row(x + token * x_stride, width, order, rows, values, scales, token, TILE)
