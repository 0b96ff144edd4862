"""Attention in plain torch: the last resort."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from text_generation_server.backends.cuda.attention.base import AttentionKernel, AttentionMetadata
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.specs import AttentionSpec

_MAX_SCORES = 2**24
"""Queries are taken a few at a time, so that a long prompt never has more scores than this."""


class TorchAttention(AttentionKernel):
    name = "torch"
    block_size = 1
    capturable = False  # It reads the spans' lengths on the host.
    warm_up_query_lengths = (1,)

    def attend(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: KvCache,
        batch: AttentionMetadata,
        sinks: Tensor | None = None,
    ) -> Tensor:
        output = queries.new_empty(len(queries), spec.query_heads, spec.value_size)
        row_ranges = pairwise(batch.query_starts.tolist())
        contexts, flags = batch.context_lengths.tolist(), batch.bidirectional_in(spec)
        bidirectional = [0] * len(contexts) if flags is None else flags.tolist()
        spans = zip(row_ranges, contexts, batch.block_tables, bidirectional, strict=True)
        for (start, stop), context, table, is_bidirectional in spans:
            window = spec.window or context
            first = max(0, context - (stop - start) - window + 1)
            positions = torch.arange(first, context, device=queries.device)
            keys, values = (_gather(half, table, positions) for half in cache)
            step = max(1, _MAX_SCORES // (spec.query_heads * len(positions)))
            for row in range(start, stop, step):
                rows = slice(row, min(row + step, stop))
                own = positions[row - stop :][:step, None]
                scores = _scores(spec, queries[rows], own, keys)
                last_seen = context - 1 if is_bidirectional else own
                hidden = (positions > last_seen) | (own - positions >= window)
                scores.masked_fill_(hidden, -math.inf)
                output[rows] = _mix_values(scores, sinks, values)
        return output


def _gather(cache: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    blocks, offsets = table[positions // cache.shape[1]].long(), positions % cache.shape[1]
    # As bytes, because torch's indexing does not cover the 8-bit floats.
    return cache.view(torch.uint8)[blocks, offsets].view(cache.dtype).float()


def _scores(spec: AttentionSpec, queries: Tensor, positions: Tensor, keys: Tensor) -> Tensor:
    """[KV heads, group, queries, keys]. `positions` [queries, 1] are those of the queries."""
    grouped = queries.float().reshape(len(queries), spec.kv_heads, -1, spec.head_size)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys).mul_(spec.scale)
    if spec.temperature:
        scores.mul_(1 + spec.temperature.beta * (positions // spec.temperature.period).log1p())
    if spec.soft_cap is not None:
        scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
    return scores


def _mix_values(scores: Tensor, sinks: Tensor | None, values: Tensor) -> Tensor:
    weights = scores.softmax(dim=-1)
    if sinks is not None:
        # This is the share of the softmax that a sink leaves to the keys.
        weights *= (
            scores.logsumexp(-1, keepdim=True) - sinks.view(len(scores), -1, 1, 1)
        ).sigmoid()
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
