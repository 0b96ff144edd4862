"""The Triton kernels of the GEMM of trellis weights, over a `TrellisStack`.

`transform_inputs` writes the operand [parts, pairs, rows], a product writes the float32 sums
[splits, pairs, an expert's columns], and `transform_outputs` adds the splits and finishes. In a
plain GEMM the pairs are the tokens, and `expert_ids` is None.

Nothing that depends on the tokens or on a matrix's size causes a compilation.
"""

# ruff: noqa: N803 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm.tile_jit import store_output
from text_generation_server.backends.cuda.gemm.trellis_decode_jit import (
    BLOCK,
    THREADS,
    decode_step,
    multiply_block,
)
from text_generation_server.backends.cuda.gemm.trellis_stack import Field
from text_generation_server.backends.cuda.operand_jit import store_scale

FIELDS = tl.constexpr(len(Field))
FIRST_BLOCK = tl.constexpr(Field.FIRST_BLOCK.value)
BLOCKS = tl.constexpr(Field.BLOCKS.value)
FIRST_SUM = tl.constexpr(Field.FIRST_SUM.value)

_ROOT = tl.constexpr(BLOCK.value**0.5)


@triton.jit(do_not_specialize=["x", "x_stride", "top_k", "expert_ids", "experts", "steps"])
def transform_inputs(
    x,
    x_stride,
    top_k,
    expert_ids,
    experts,
    sources,
    input_scales,
    steps,
    values,
    scales,
    RUN: tl.constexpr,
):
    """The grid is (pairs, parts). A program takes `RUN` blocks of its row at a time."""
    pair, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    expert = 0 if expert_ids is None else tl.minimum(tl.load(expert_ids + pair), experts - 1)
    rows, own = steps * BLOCK, part * tl.num_programs(0) + pair
    x += pair // top_k * x_stride
    sources += (part * experts + expert) * rows
    input_scales += (part * experts + expert) * rows
    places = tl.arange(0, RUN * BLOCK)
    factor = 1.0
    if scales is not None:
        largest = tl.zeros((RUN * BLOCK,), tl.float32)
        for start in range(0, rows, RUN * BLOCK):
            scaled = _scaled_inputs(x, sources, input_scales, start + places, rows)
            largest = tl.maximum(largest, tl.abs(scaled))
        factor = store_scale(scales + own, tl.max(largest) * _ROOT)
    for start in range(0, rows, RUN * BLOCK):
        scaled = _scaled_inputs(x, sources, input_scales, start + places, rows) * factor
        # Four threads share a step's rows, and tensor cores deal them two at a time.
        dealt = _hadamard(scaled.reshape(RUN, BLOCK)).reshape(RUN, 4, 16, 2).permute(0, 2, 1, 3)
        inside = start + places < rows
        tl.store(values + own * rows + start + places, dealt.reshape(RUN * BLOCK), inside)


@triton.jit
def _scaled_inputs(x, sources, input_scales, row, rows):
    scale = tl.load(input_scales + row, row < rows, other=0.0).to(tl.float32)
    return tl.load(x + tl.load(sources + row, row < rows, other=0)).to(tl.float32) * scale


@triton.jit(do_not_specialize=["tokens", "steps", "splits", "width"])
def trellis_gemm(
    x,
    sums,
    tokens,
    splits,
    width,
    table,
    words,
    steps,
    WORDS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The grid is (token tiles, blocks of the widest part, parts x splits)."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    entry = table + tl.program_id(2) // splits * FIELDS
    if tl.program_id(1) < tl.load(entry + BLOCKS):
        row, is_token = tl.minimum(token, tokens - 1), token < tokens
        total = multiply_split(
            x, row, is_token, tokens, splits, entry, words, steps, WORDS, CODEBOOK, STAGES
        )
        store_split(sums, total, token, is_token, tokens, splits, width, entry)


@triton.jit
def multiply_split(
    x,
    pair,
    is_pair,
    pairs,
    splits,
    entry,
    words,
    steps,
    WORDS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """float32 [pairs of the tile, BLOCK]: the sum over this program's share of the steps."""
    part, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    block = (tl.load(entry + FIRST_BLOCK) + tl.program_id(1)).to(tl.int64)
    return multiply_block(
        x + (part * pairs + pair) * steps * BLOCK,
        is_pair,
        words + block * steps * (WORDS * 2 * THREADS),
        split * steps // splits,
        (split + 1) * steps // splits,
        WORDS,
        CODEBOOK,
        STAGES,
    )


@triton.jit
def store_split(sums, total, pair, is_pair, pairs, splits, width, entry):
    """`width` is the number of blocks in a row of sums."""
    row = (tl.program_id(2) % splits * pairs + pair).to(tl.int64)
    block = row * width + tl.load(entry + FIRST_SUM) + tl.program_id(1)
    tl.store(sums + block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], total, is_pair[:, None])


@triton.jit
def expand_trellis(dense, words, WORDS: tl.constexpr, CODEBOOK: tl.constexpr):
    """The blocks at `words` as [columns, rows], with the rows in the operand's order.

    The grid is (steps, blocks).
    """
    step, block, steps = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    values = decode_step(words + (block * steps + step) * (WORDS * 2 * THREADS), WORDS, CODEBOOK)
    values = values.reshape(8, 4, 4, 2, 2, 16, 2).permute(0, 3, 1, 4, 5, 2, 6)
    column = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    places = (column * steps + step) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(dense + places, values.reshape(BLOCK, BLOCK))


@triton.jit(
    do_not_specialize=[
        *("splits", "width", "expert_ids", "experts"),
        *("output", "output_stride", "is_wide"),
    ]
)
def transform_outputs(
    sums,
    splits,
    width,
    x_scales,
    expert_ids,
    experts,
    table,
    destinations,
    output_scales,
    bias,
    output,
    output_stride,
    is_wide,
    RUN: tl.constexpr,
):
    """The grid is (pairs, runs of `RUN` blocks of the widest part, parts).

    The splits are added in order, so the result does not depend on which finished first.
    """
    pair, pairs, part = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.program_id(2)
    expert = 0 if expert_ids is None else tl.load(expert_ids + pair)
    entry = table + (part * experts + tl.minimum(expert, experts - 1)) * FIELDS
    place = tl.program_id(1) * RUN * BLOCK + tl.arange(0, RUN * BLOCK)
    inside = place < tl.where(expert < experts, tl.load(entry + BLOCKS), 0) * BLOCK

    own = sums + (pair * width + tl.load(entry + FIRST_SUM)) * BLOCK + place
    total = tl.zeros((RUN * BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(own + (split * pairs * width) * BLOCK, inside, other=0.0)
    column = tl.load(entry + FIRST_BLOCK) * BLOCK + place
    total = _hadamard(total.reshape(RUN, BLOCK)).reshape(RUN * BLOCK)
    total *= tl.load(output_scales + column, inside, other=0.0).to(tl.float32)
    if x_scales is not None:
        total *= tl.load(x_scales + part * pairs + pair)
    destination = tl.load(destinations + column, inside, other=-1)
    if bias is not None:
        total += tl.load(bias + destination, destination >= 0, other=0.0)
    store_output(output, pair * output_stride + destination, total, destination >= 0, is_wide)


@triton.jit
def _hadamard(x):
    """Of each row of [rows, BLOCK]. A stage mixes the index's lowest bit, and makes it the top."""
    for _ in tl.static_range(7):
        even, odd = x.reshape(x.shape[0], BLOCK // 2, 2).split()
        x = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(x.shape)
    return x * (1 / _ROOT)
