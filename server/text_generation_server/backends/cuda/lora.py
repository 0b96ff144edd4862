"""LoRA as two grouped GEMMs, shrink and expand. Id 0, the base model, has no matrices in them."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from text_generation_server.backends.cuda.grouped_gemm.base import (
    ExpertMatrix,
    GroupedWeights,
    SortedPairs,
)
from text_generation_server.backends.cuda.kernel_set import KernelSet
from text_generation_server.backends.specs import LoraWeights
from text_generation_server.weights import DenseWeight

# `a` has too few columns to keep a GPU busy, so its inputs are split into runs of this many.
_SPLIT_INPUTS = 1024


class LoraIds:
    """Each row's adapter. The projections of a pass share the work of sorting the rows by it."""

    def __init__(self, ids: Tensor) -> None:
        self.ids = ids
        self.sorted_pairs = cache(partial(SortedPairs.of, ids))


class Lora:
    def __init__(self, kernels: KernelSet, updates: Sequence[LoraWeights]) -> None:
        self._num_ids = 1 + max(update.lora_id for update in updates)
        by_id = [[it for it in updates if it.lora_id == n] for n in range(self._num_ids)]
        inputs, dtype = len(updates[0].a), kernels.target.dtype
        self._splits = -(-inputs // _SPLIT_INPUTS)
        self._ranks = max(sum(len(update.b) for update in own) for own in by_id)
        a = [_splits_of_a(own, self._ranks, dtype) for own in by_id]
        b = [_each_b(own, dtype) for own in by_id]
        self._shrink = kernels.grouped_gemm("adapters", GroupedWeights(a, inputs, torch.float32))
        self._expand = kernels.grouped_gemm(
            "adapters", GroupedWeights(b, self._ranks, torch.float32, accumulates=True)
        )

    def __call__(self, x: Tensor, y: Tensor, lora_ids: LoraIds) -> Tensor:
        pairs = lora_ids.sorted_pairs(self._num_ids)
        # The columns past the rank of a row's adapter are never written, and never multiplied.
        partials = x.new_empty((len(x), self._splits, self._ranks), dtype=torch.float32)
        self._shrink(x, pairs, partials.flatten(1))
        self._expand(partials.sum(dim=1).to(x.dtype), pairs, y)
        return y


def _splits_of_a(own: Sequence[LoraWeights], ranks: int, dtype: torch.dtype) -> list[ExpertMatrix]:
    if not own:
        return []
    whole = torch.cat([update.a for update in own], dim=1).to(dtype)
    return [
        ExpertMatrix(DenseWeight(split.T), index * ranks, index * _SPLIT_INPUTS)
        for index, split in enumerate(torch.split(whole, _SPLIT_INPUTS))
    ]


def _each_b(own: Sequence[LoraWeights], dtype: torch.dtype) -> list[ExpertMatrix]:
    first_ranks = accumulate((len(update.b) for update in own), initial=0)
    return [
        ExpertMatrix(DenseWeight(update.b.T.to(dtype)), update.first_column, first_rank)
        for update, first_rank in zip(own, first_ranks, strict=False)
    ]
