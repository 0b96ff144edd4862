"""Grouped GEMM in Triton, with one launch for each stack of weights, whatever the routing."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.tiles import tiles_for
from text_generation_server.backends.cuda.gemm.triton_kernel import PERMUTE_ROWS, TritonGemm
from text_generation_server.backends.cuda.grouped_gemm import grouped_gemm_jit
from text_generation_server.backends.cuda.grouped_gemm.base import (
    GroupedGemm,
    GroupedGemmKernel,
    GroupedWeights,
    SortedPairs,
)
from text_generation_server.backends.cuda.grouped_gemm.stacked_weights import (
    STACKERS,
    DenseStack,
    PackedStack,
    stack_weights,
)
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import PackedWeight
from text_generation_server.weights.bits import WORD_BITS


class TritonGroupedGemm(GroupedGemmKernel):
    name = "triton"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        tiles = tiles_for(target.dtype)
        self._narrow, self._wide = tiles[0], tiles[-1]
        self._counting = torch.arange(WORD_BITS, dtype=torch.int32, device=target.device)

    def refusal(self, weights: GroupedWeights) -> str | None:
        if self.target.capability < (8, 0):
            return "it needs compute capability 8.0"
        if others := {it.weight.encoding for it in weights.matrices} - STACKERS.keys():
            return f"it cannot stack {min(others)} weights"
        # Packed weights are decoded by the plain GEMM's code, and so have its limits.
        packed = [it.weight for it in weights.matrices if isinstance(it.weight, PackedWeight)]
        return next(filter(None, map(TritonGemm(self.target).refusal, packed)), None)

    def bind(self, weights: GroupedWeights) -> GroupedGemm:
        return partial(self._run, stack_weights(weights, self.target), weights.accumulates)

    def warm_up_pair_counts(self, num_experts: int) -> Sequence[int]:
        return 1, num_experts * self._narrow.tokens + 1

    def _run(
        self,
        stacks: Sequence[DenseStack | PackedStack],
        accumulates: bool,
        x: Tensor,
        pairs: SortedPairs,
        output: Tensor,
    ) -> None:
        num_pairs, num_experts = len(output), len(pairs.starts) - 1
        tile = self._narrow if num_pairs <= num_experts * self._narrow.tokens else self._wide
        # Each expert that was chosen may end in a tile that is not full.
        token_tiles = min(num_pairs // tile.tokens + num_experts, num_pairs)
        settings = {"EXPERTS": num_experts, "ACCUMULATES": accumulates, **tile.launch_options()}
        for stack in stacks:
            grid = (token_tiles, -(-stack.widest // tile.columns), len(stack.table))
            common = (output, output.stride(0), pairs.order, pairs.starts, stack.table)
            if isinstance(stack, DenseStack):
                inputs = (x, x.stride(0), num_pairs // len(x))
                grouped_gemm_jit.grouped_gemm_dense[grid](
                    *inputs, *common, stack.weights, stack.multiple, **settings
                )
            else:
                in_order = _in_stored_order(x, pairs, stack.permutations)
                grouped_gemm_jit.grouped_gemm_packed[grid](
                    *in_order, *common, self._counting, *stack.arguments, **settings
                )


def _in_stored_order(
    x: Tensor, pairs: SortedPairs, permutations: Tensor | None
) -> tuple[Tensor, int, int, int]:
    """The kernel's arguments `x`, `x_stride`, `top_k` and `matrix_rows`."""
    num_pairs = len(pairs.expert_ids)
    top_k = num_pairs // len(x)
    if permutations is None:
        return x, x.stride(0), top_k, 0
    matrices, experts, rows = permutations.shape
    permuted = x.new_empty(matrices, num_pairs, rows)
    grouped_gemm_jit.permute_pairs[num_pairs, -(-rows // PERMUTE_ROWS), matrices](
        x, x.stride(0), top_k, pairs.expert_ids, permutations, permuted, rows, experts, PERMUTE_ROWS
    )
    return permuted, rows, 1, num_pairs
