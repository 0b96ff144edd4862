"""Routed products in Triton: one launch for each bank, whatever was chosen."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.matrix.tiles import Tile, tiles_for
from text_generation_server.backends.cuda.matrix.triton_kernel import TritonMatrixKernel
from text_generation_server.backends.cuda.routed import routed_jit
from text_generation_server.backends.cuda.routed.banks import DenseBank, PackedBank, to_banks
from text_generation_server.backends.cuda.routed.base import (
    RoutedKernel,
    RoutedProduct,
    RoutedWeights,
    Routes,
)
from text_generation_server.weights import PackedWeight
from text_generation_server.weights.bits import WORD_BITS

_PERMUTE_ROWS = 512


class TritonRoutedKernel(RoutedKernel):
    name = "triton"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        tiles = tiles_for(target.dtype)
        self._narrow, self._wide = tiles[0], tiles[-1]
        self._counting = torch.arange(WORD_BITS, dtype=torch.int32, device=target.device)

    def refusal(self, weights: RoutedWeights) -> str | None:
        if self.target.capability < (8, 0):
            return "it needs compute capability 8.0"
        # It decodes weights with that kernel's code, and so has its limits.
        refusal = TritonMatrixKernel(self.target).refusal
        packed = [it.matrix for it in weights.pieces if isinstance(it.matrix, PackedWeight)]
        return next(filter(None, map(refusal, packed)), None)

    def bind(self, weights: RoutedWeights) -> RoutedProduct:
        return partial(self._multiply, to_banks(weights, self.target), weights.adds)

    def warm_up_slot_counts(self, members: int) -> Sequence[int]:
        return 1, members * self._narrow.tokens + 1

    def _multiply(
        self,
        banks: Sequence[DenseBank | PackedBank],
        adds: bool,
        x: Tensor,
        routes: Routes,
        output: Tensor,
    ) -> None:
        slots, members = len(output), len(routes.starts) - 1
        tile = self._narrow if slots <= members * self._narrow.tokens else self._wide
        # Each member that was chosen may end in a tile that is not full.
        token_tiles = min(slots // tile.tokens + members, slots)
        for bank in banks:
            grid = (token_tiles, -(-bank.widest // tile.columns), len(bank.table))
            common = (output, output.stride(0), routes.order, routes.starts, bank.table)
            settings = {"MEMBERS": members, "ADDS": adds, **_settings(tile)}
            if isinstance(bank, DenseBank):
                inputs = (x, x.stride(0), slots // len(x))
                routed_jit.multiply_dense[grid](
                    *inputs, *common, bank.weights, bank.multiple, **settings
                )
            else:
                in_order = _in_stored_order(x, routes, bank.permutations)
                routed_jit.multiply_packed[grid](
                    *in_order, *common, *self._arguments(bank), **settings
                )

    def _arguments(self, bank: PackedBank) -> tuple[object, ...]:
        return (
            bank.words,
            bank.scales.view(torch.int32),
            bank.units,
            None if bank.zeros is None else bank.zeros.view(torch.int32),
            self._counting,
            bank.columns,
            tuple(kind.bits for kind in bank.kinds),
            tuple(kind.group_rows for kind in bank.kinds),
            bank.scale_bits,
        )


def _settings(tile: Tile) -> dict[str, int]:
    return {
        "TOKENS": tile.tokens,
        "COLUMNS": tile.columns,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def _in_stored_order(
    x: Tensor, routes: Routes, permutations: Tensor | None
) -> tuple[Tensor, int, int, int]:
    """The inputs, their stride, the slots that share a row, and the rows from part to part."""
    slots = len(routes.choices)
    if permutations is None:
        return x, x.stride(0), slots // len(x), 0
    parts, members, rows = permutations.shape
    permuted = x.new_empty(parts, slots, rows)
    routed_jit.permute_slots[slots, -(-rows // _PERMUTE_ROWS), parts](
        x,
        x.stride(0),
        slots // len(x),
        routes.choices,
        permutations,
        permuted,
        rows,
        members,
        _PERMUTE_ROWS,
    )
    return permuted, rows, 1, slots
