"""The Triton kernels of a routed product, over the banks of `banks.py`.

A product's grid is (token tiles, column tiles, parts). It is sized for the worst routing, and a
program that finds no slots or no piece ends before it reads a weight. Like the plain product, it
computes the transpose, and nothing that depends on the tokens causes a compilation.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server import weights
from text_generation_server.backends.cuda.matrix.weights_jit import (
    INTERPRETED,
    STEP_ROWS,
    decode_step,
)

BLOCK_ROWS = tl.constexpr(weights.BLOCK_ROWS)
DENSE_STEP_ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["slots_per_row", "part_rows", "output", "output_stride"])
def multiply_packed(
    x,
    x_stride,
    slots_per_row,
    part_rows,
    output,
    output_stride,
    order,
    starts,
    table,
    words,
    scales,
    units,
    zeros,
    counting,
    columns,
    BITS: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    MEMBERS: tl.constexpr,
    ADDS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The tuples have an entry for each kind of segment. A piece has no rows of those it lacks."""
    member, slot, is_slot, has_slots = _find_slots(order, starts, MEMBERS, TOKENS)
    piece = table + (tl.program_id(2) * MEMBERS + member) * (2 + 4 * len(BITS))
    first_column = tl.program_id(1) * COLUMNS
    if has_slots & (first_column < tl.load(piece + 1)):
        row = tl.arange(0, STEP_ROWS)[:, None]
        inputs = x + (tl.program_id(2) * part_rows + slot // slots_per_row) * x_stride + row
        total = tl.zeros((COLUMNS, TOKENS), tl.float32)
        for i in tl.static_range(len(BITS)):
            segment = piece + 2 + 4 * i
            first_row = tl.load(segment).to(tl.int32) * BLOCK_ROWS
            rows = tl.load(segment + 1).to(tl.int32) * BLOCK_ROWS
            first_line, first_group = tl.load(segment + 2), tl.load(segment + 3)
            for step in range(tl.cdiv(rows, STEP_ROWS)):
                is_input = (row < rows - step * STEP_ROWS) & is_slot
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
                total = _add_product(total, weights, block)
        _write(total, output + slot * output_stride, is_slot, piece, ADDS)


@triton.jit(do_not_specialize=["slots_per_row", "output", "output_stride"])
def multiply_dense(
    x,
    x_stride,
    slots_per_row,
    output,
    output_stride,
    order,
    starts,
    table,
    weights,
    MULTIPLE: tl.constexpr,
    MEMBERS: tl.constexpr,
    ADDS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    member, slot, is_slot, has_slots = _find_slots(order, starts, MEMBERS, TOKENS)
    piece = table + (tl.program_id(2) * MEMBERS + member) * 5
    first_column, columns = tl.program_id(1) * COLUMNS, tl.load(piece + 1)
    if has_slots & (first_column < columns):
        rows = tl.load(piece + 4).to(tl.int32) * MULTIPLE
        row = tl.arange(0, DENSE_STEP_ROWS)
        column = first_column + tl.arange(0, COLUMNS)[:, None]
        own = weights + tl.load(piece + 2) * MULTIPLE + column.to(tl.int64) * rows + row[None, :]
        inputs = x + slot // slots_per_row * x_stride + tl.load(piece + 3) * MULTIPLE + row[:, None]
        total = tl.zeros((COLUMNS, TOKENS), tl.float32)
        for step in range(tl.cdiv(rows, DENSE_STEP_ROWS)):
            first_row = step * DENSE_STEP_ROWS
            is_row = row < rows - first_row
            block = tl.load(inputs + first_row, is_row[:, None] & is_slot, other=0.0)
            tile = tl.load(own + first_row, is_row[None, :] & (column < columns), other=0.0)
            total = _add_product(total, tile, block)
        _write(total, output + slot * output_stride, is_slot, piece, ADDS)


@triton.jit
def _find_slots(order, starts, MEMBERS: tl.constexpr, TOKENS: tl.constexpr):
    """This program's member, its [1, TOKENS] slots, which of them are real, and whether any is.

    The members' slots are cut into tiles in turn, and the grid's first axis counts those.
    """
    PADDED: tl.constexpr = triton.next_power_of_2(MEMBERS)
    members = tl.arange(0, PADDED)
    is_member = members < MEMBERS
    ends = tl.load(starts + members + 1, is_member, other=0)
    tiles = tl.cdiv(ends - tl.load(starts + members, is_member, other=0), TOKENS)
    # A program beyond the last tile falls to the last member, past the end of its slots.
    is_earlier = (tl.cumsum(tiles, 0) <= tl.program_id(0)) & (members < MEMBERS - 1)
    member = tl.sum(is_earlier.to(tl.int32))
    tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))
    first, end = tl.load(starts + member) + tile * TOKENS, tl.load(starts + member + 1)
    place = first + tl.arange(0, TOKENS)[None, :]
    return member, tl.load(order + place, place < end, other=0), place < end, first < end


@triton.jit
def _add_product(total, weights, block):
    if INTERPRETED:  # It would multiply bfloat16's bits as integers.
        weights, block = weights.to(tl.float32), block.to(tl.float32)
    return tl.dot(weights, block, total, input_precision="ieee")


@triton.jit
def _write(total, rows, is_slot, piece, ADDS: tl.constexpr):
    column = tl.program_id(1) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    places, inside = rows + tl.load(piece) + column, is_slot & (column < tl.load(piece + 1))
    if ADDS:
        total += tl.load(places, inside, other=0.0)
    tl.store(places, total.to(rows.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["slots_per_row", "choices"])
def permute_slots(
    x,
    x_stride,
    slots_per_row,
    choices,
    permutations,
    output,
    stored_rows,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Each slot's input in the order of each part of its member. Grid: (slots, tiles, parts)."""
    slot, part = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    member = tl.minimum(tl.load(choices + slot), MEMBERS - 1)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_row = row < stored_rows
    source = tl.load(permutations + (part * MEMBERS + member) * stored_rows + row, is_row, other=0)
    values = tl.load(x + slot // slots_per_row * x_stride + source)
    tl.store(output + (part * tl.num_programs(0) + slot) * stored_rows + row, values, is_row)
