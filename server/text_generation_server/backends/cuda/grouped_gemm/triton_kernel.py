"""Grouped GEMM in Triton, with one launch for each stack of weights, whatever the routing."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from text_generation_server.backends.cuda.compilation import INTERPRETED, compile_in_parallel
from text_generation_server.backends.cuda.gemm.tiles import MAX_REGISTERS, Tile, tiling_for
from text_generation_server.backends.cuda.gemm.trellis_kernel import TokenTile
from text_generation_server.backends.cuda.gemm.triton_kernel import (
    OPERAND_OPTIONS,
    TritonGemm,
    output_arguments,
)
from text_generation_server.backends.cuda.grouped_gemm import grouped_gemm_jit
from text_generation_server.backends.cuda.grouped_gemm.base import (
    GroupedGemm,
    GroupedGemmKernel,
    GroupedWeights,
    SortedPairs,
)
from text_generation_server.backends.cuda.grouped_gemm.stacked_weights import (
    STACKERS,
    AnyStack,
    DenseStack,
    PackedStack,
    stack_weights,
)
from text_generation_server.backends.cuda.grouped_gemm.trellis_experts import TrellisExperts
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.operand import Operand, OperandFormat
from text_generation_server.weights import PackedWeight


class _DenseTile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int


_TENSOR_CORE_TILES = (_DenseTile(16, 64, warps=4, stages=4), _DenseTile(64, 128, warps=8, stages=3))
_MULTIPLY_ADD_TILES = (_DenseTile(16, 32, warps=4, stages=2),)

_AnyTile = TypeVar("_AnyTile", Tile, TokenTile, _DenseTile)


class TritonGroupedGemm(GroupedGemmKernel):
    name = "triton"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._tiling = tiling_for(target)
        narrow, *_, wide = self._tiling.tiles
        # Each pair's row of the output has an address of its own, which takes more registers.
        self._packed_tiles = [tile._replace(max_registers=MAX_REGISTERS) for tile in (narrow, wide)]
        self._dense_tiles = _TENSOR_CORE_TILES if self._tiling.is_scaled else _MULTIPLY_ADD_TILES

    def refusal(self, weights: GroupedWeights) -> str | None:
        if others := {it.weight.encoding for it in weights.matrices} - STACKERS.keys():
            return f"it cannot stack {min(others)} weights"
        # Packed weights are decoded by the plain GEMM's code, and so have its limits.
        packed = [it.weight for it in weights.matrices if isinstance(it.weight, PackedWeight)]
        return next(filter(None, map(TritonGemm(self.target).refusal, packed)), None)

    def bind(self, weights: GroupedWeights) -> GroupedGemm:
        stacks = stack_weights(weights, self.target)
        packed = [stack for stack in stacks if isinstance(stack, PackedStack)]
        if packed and not INTERPRETED:
            self._compile(packed, weights)
        return partial(self._run, stacks, weights.accumulates)

    def warm_up_pair_counts(self, num_experts: int) -> Sequence[int]:
        return 1, num_experts * self._dense_tiles[0].tokens + 1

    def _run(
        self,
        stacks: Sequence[AnyStack],
        accumulates: bool,
        x: Tensor,
        pairs: SortedPairs,
        output: Tensor,
    ) -> None:
        for stack in stacks:
            if isinstance(stack, DenseStack):
                self._run_dense(stack, accumulates, x, pairs, output)
                continue
            if isinstance(stack, TrellisExperts):
                stack.multiply(x, pairs, output, *_tile_for(stack.tiles, pairs))
                continue
            operand = self._operands(stack, x, pairs)
            tile, token_tiles = _tile_for(self._packed_tiles, pairs)
            grouped_gemm_jit.grouped_gemm_packed[token_tiles, len(stack.table)](
                *self._packed_arguments(stack, accumulates, operand, pairs, output),
                **tile.launch_options(stack.weights.format.table_words),
            )

    def _run_dense(
        self, stack: DenseStack, accumulates: bool, x: Tensor, pairs: SortedPairs, output: Tensor
    ) -> None:
        tile, token_tiles = _tile_for(self._dense_tiles, pairs)
        grid = (token_tiles, -(-stack.widest // tile.columns), len(stack.table))
        grouped_gemm_jit.grouped_gemm_dense[grid](
            *(x, x.stride(0), len(output) // len(x), output, output.stride(0)),
            *(pairs.order, pairs.starts, stack.table, stack.weights, stack.multiple),
            *(pairs.num_experts, accumulates, tile.tokens, tile.columns),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _empty_operands(self, stack: PackedStack, num_pairs: int) -> Operand:
        form = OperandFormat(stack.orders, self._tiling.operand_dtype, self._tiling.is_scaled)
        return form.empty(len(stack.orders) * num_pairs)

    def _operands(self, stack: PackedStack, x: Tensor, pairs: SortedPairs) -> Operand:
        num_pairs, (orders, experts, rows) = len(pairs.expert_ids), stack.orders.shape
        operand = self._empty_operands(stack, num_pairs)
        grouped_gemm_jit.write_operands[num_pairs, orders](
            *(x, x.shape[1], num_pairs // len(x), pairs.expert_ids),
            *(stack.orders, rows, *operand, experts),
            **OPERAND_OPTIONS,
        )
        return operand

    def _packed_arguments(
        self,
        stack: PackedStack,
        accumulates: bool,
        operand: Operand,
        pairs: SortedPairs,
        output: Tensor,
    ) -> tuple[object, ...]:
        return (
            *(*operand, stack.orders.shape[2], len(output), *output_arguments(output, self.target)),
            *(pairs.order, pairs.starts, stack.table, *stack.weights.arguments()),
            *(pairs.num_experts, accumulates),
        )

    def _compile(self, stacks: Sequence[PackedStack], weights: GroupedWeights) -> None:
        output = torch.zeros(1, 1, device=self.target.device)
        pairs = SortedPairs.of(output[0].long(), len(weights.experts))
        warm_up = partial(grouped_gemm_jit.grouped_gemm_packed.warmup, grid=(1,))
        warm_ups = []
        for stack in stacks:
            operand = self._empty_operands(stack, 1)
            arguments = self._packed_arguments(stack, weights.accumulates, operand, pairs, output)
            for tile in self._packed_tiles:
                options = tile.launch_options(stack.weights.format.table_words)
                warm_ups.append(partial(warm_up, *arguments, **options))
        compile_in_parallel("Compiling the experts' kernels", warm_ups)


def _tile_for(tiles: Sequence[_AnyTile], pairs: SortedPairs) -> tuple[_AnyTile, int]:
    """The narrow tile if it holds an expert's share of the pairs, and the most tiles they take."""
    num_pairs, num_experts = len(pairs.expert_ids), pairs.num_experts
    tile = tiles[0] if num_pairs <= num_experts * tiles[0].tokens else tiles[-1]
    # Each expert that was chosen may end in a tile that is not full.
    return tile, min(num_pairs // tile.tokens + num_experts, num_pairs)
