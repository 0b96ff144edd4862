"""The Triton kernel that looks tokens up in a packed table."""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm.decode_jit import LINE_WORDS, THREADS, TILE_COLUMNS
from text_generation_server.backends.cuda.gemm.tile_jit import (
    FIRST_LINE,
    STEP_ROWS,
    STEPS,
    dequantize_step,
)


@triton.jit(do_not_specialize=["ids", "width", "count"])
def look_up(
    ids, rows, width, count, table, words, scales, units, zeros, factors, FORMAT: tl.constexpr
):
    """The grid is (tokens, steps). The table has one width, and `count` columns of `width` rows.

    A program decodes a whole step of the token's tile with the GEMM's code, and keeps one column.
    That is as much work for a token as a GEMM spends on 128 of its columns.
    """
    BITS: tl.constexpr = FORMAT.widths[0]
    token, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    wanted = tl.load(ids + token)
    inside = tl.minimum(tl.maximum(wanted, 0), count - 1)
    entry = table + inside // TILE_COLUMNS * (STEPS + 1)
    lines = words + (tl.load(entry + FIRST_LINE) + step * BITS).to(tl.int64) * LINE_WORDS
    weights = dequantize_step(entry, step, lines, scales, units, zeros, factors, FORMAT, BITS)

    thread, column = tl.arange(0, THREADS)[:, None], inside % TILE_COLUMNS
    is_kept = (tl.arange(0, 4) == column % 4) & (wanted == inside)
    kept = tl.sum(tl.where(is_kept[None, :, None], weights, 0.0), axis=1)
    row = step * STEP_ROWS + thread % 4 * 32 + tl.arange(0, 32)[None, :]
    tl.store(rows + token * width + row, kept, (thread // 4 == column // 4) & (row < width))
