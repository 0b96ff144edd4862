"""LoRA, as two routed products whose members are the adapters. Member 0 has no weights."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kernel_set import KernelSet
from text_generation_server.backends.cuda.routed.base import Piece, RoutedWeights, Routes
from text_generation_server.backends.specs import LoraWeights
from text_generation_server.weights import DenseWeight

# `a` has too few columns to keep a GPU busy, so each run of this many inputs is a piece by itself.
_SEGMENT_INPUTS = 1024


class Adapters:
    """Each row's adapter in one pass, whose projections share the sorting."""

    def __init__(self, numbers: Tensor) -> None:
        self.numbers = numbers
        self._routes: dict[int, Routes] = {}

    def routes(self, members: int) -> Routes:
        if members not in self._routes:
            self._routes[members] = Routes.of(self.numbers, members)
        return self._routes[members]


class LowRankUpdates:
    def __init__(self, kernels: KernelSet, target: Target, updates: Sequence[LoraWeights]) -> None:
        self._members = 1 + max(update.lora_id for update in updates)
        by_adapter = [[it for it in updates if it.lora_id == n] for n in range(self._members)]
        inputs = len(updates[0].a)
        self._segments = -(-inputs // _SEGMENT_INPUTS)
        self._ranks = max(sum(len(update.b) for update in own) for own in by_adapter)
        firsts = [_segments_of_a(own, self._ranks, target.dtype) for own in by_adapter]
        seconds = [_each_b(own, target.dtype) for own in by_adapter]
        self._shrink = kernels.routed("adapters", RoutedWeights(firsts, inputs, torch.float32))
        self._expand = kernels.routed(
            "adapters", RoutedWeights(seconds, self._ranks, torch.float32, adds=True)
        )

    def __call__(self, x: Tensor, y: Tensor, adapters: Adapters) -> Tensor:
        routes = adapters.routes(self._members)
        # What lies beyond a row's own ranks is never written, and never multiplied.
        partials = x.new_empty((len(x), self._segments, self._ranks), dtype=torch.float32)
        self._shrink(x, routes, partials.flatten(1))
        self._expand(partials.sum(dim=1).to(x.dtype), routes, y)
        return y


def _segments_of_a(updates: Sequence[LoraWeights], ranks: int, dtype: torch.dtype) -> list[Piece]:
    if not updates:
        return []
    whole = torch.cat([update.a for update in updates], dim=1).to(dtype)
    return [
        Piece(DenseWeight(segment.T), index * ranks, index * _SEGMENT_INPUTS)
        for index, segment in enumerate(torch.split(whole, _SEGMENT_INPUTS))
    ]


def _each_b(updates: Sequence[LoraWeights], dtype: torch.dtype) -> list[Piece]:
    first_ranks = accumulate((len(update.b) for update in updates), initial=0)
    return [
        Piece(DenseWeight(update.b.T.to(dtype)), update.first_column, first_rank)
        for update, first_rank in zip(updates, first_ranks, strict=False)
    ]
