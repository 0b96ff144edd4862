"""The product of the grouped GEMM of trellis weights. Its transforms are in `trellis_jit.py`."""

# ruff: noqa: N803 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import trellis_jit
from text_generation_server.backends.cuda.grouped_gemm.grouped_gemm_jit import find_pairs


@triton.jit(do_not_specialize=["pairs", "splits", "width", "steps"])
def grouped_gemm_trellis(
    x,
    sums,
    pairs,
    splits,
    width,
    table,
    words,
    steps,
    order,
    starts,
    EXPERTS: tl.constexpr,
    WORDS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The grid is (tiles of pairs, blocks of the widest part, parts x splits)."""
    expert, ranks, is_pair, has_pairs = find_pairs(starts, EXPERTS, TOKENS)
    entry = table + (tl.program_id(2) // splits * EXPERTS + expert) * trellis_jit.FIELDS
    if has_pairs & (tl.program_id(1) < tl.load(entry + trellis_jit.BLOCKS)):
        pair = tl.load(order + ranks, is_pair, other=0)
        total = trellis_jit.multiply_split(
            x, pair, is_pair, pairs, splits, entry, words, steps, WORDS, CODEBOOK, STAGES
        )
        trellis_jit.store_split(sums, total, pair, is_pair, pairs, splits, width, entry)
