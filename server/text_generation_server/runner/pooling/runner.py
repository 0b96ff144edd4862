"""Computes a batch of whole inputs, end to end with no padding, and pools each into one vector."""

from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch

from text_generation_server.backends.base import BatchOperation, HostBackend, HostRows
from text_generation_server.backends.device import DeviceBackend
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.checkpoint.pooling import PoolingMode
from text_generation_server.pb.shard_pb2 import EncodeRequest, WarmupRequest
from text_generation_server.runner.pooling.model import PoolingModel


class PoolingRunner:
    def __init__(self, model: PoolingModel, limits: WarmupRequest) -> None:
        self._model, self._limits, self._modes = model, limits, model.settings.modes
        model.set_limits(limits.max_total_tokens, limits.max_step_tokens)
        # With one of these, the last block computes only the row that is pooled.
        self._pools_one_row = self._modes in (("cls",), ("lasttoken",))
        self._forward = self._compile()

    def encode(self, request: EncodeRequest) -> HostRows:
        """[inputs, dimensions]. On the CPU, no other input changes a bit of an input's vector."""
        lengths, token_ids = list(request.lengths), list(request.token_ids)
        self._validate(lengths, token_ids)
        starts = list(accumulate(lengths, initial=0))
        blocks = accumulate(map(self._model.caches.blocks_for, lengths), initial=0)
        tables = (list(range(*bounds)) for bounds in pairwise(blocks))
        spans = [
            Span(0, length, table, is_bidirectional=True)
            for length, table in zip(lengths, tables, strict=True)
        ]
        positions = np.arange(len(token_ids)) - np.repeat(starts[:-1], lengths)
        self._model.stage(np.array(token_ids), positions, np.array(request.token_types, np.int64))

        rows = list(range(len(token_ids)))
        if self._pools_one_row:
            rows = starts[:-1] if self._modes == ("cls",) else [stop - 1 for stop in starts[1:]]
        hidden: HostRows = self._forward(Batch(token_ids, spans, rows)).float().cpu().numpy()
        if self._pools_one_row:
            return hidden.copy()
        inputs = (hidden[start:stop] for start, stop in pairwise(starts))
        return np.stack([np.concatenate([_pool(it, own) for it in self._modes]) for own in inputs])

    def _compile(self) -> BatchOperation:
        backend, config, limits = self._model.backend, self._model.caches, self._limits
        tokens, inputs = limits.max_step_tokens, limits.num_slots
        # No input outlives its pass, so layers of one shape take turns in one cache.
        shared = {
            spec: backend.allocate_cache(spec, config.blocks_for(tokens) + inputs)
            for spec in set(config.specs.values())
        }
        caches = {name: shared[spec] for name, spec in config.specs.items()}
        forward = partial(self._model.forward, caches)
        if isinstance(backend, HostBackend):
            return backend.compile(forward, tokens, inputs if self._pools_one_row else tokens)
        assert isinstance(backend, DeviceBackend)
        backend.drop_graphs("this model does not generate")
        no_latest_tokens = backend.device.upload(torch.zeros(1, dtype=torch.int32))
        return backend.compile_steps(forward, no_latest_tokens, limits.max_total_tokens)

    def _validate(self, lengths: list[int], token_ids: list[int]) -> None:
        """On a GPU, an index out of bounds would overwrite other memory or end the process."""
        limits = self._limits
        if not 0 < len(lengths) <= limits.num_slots or len(token_ids) > limits.max_step_tokens:
            raise ValueError("the batch is empty, or larger than the one warmed up")
        if min(lengths) < 1 or max(lengths) > limits.max_total_tokens:
            raise ValueError("an input is empty, or longer than those warmed up")
        if sum(lengths) != len(token_ids) or max(token_ids) >= self._model.vocab_size:
            raise ValueError("the token ids do not fit the lengths or the vocabulary")


def _pool(mode: PoolingMode, hidden: HostRows) -> HostRows:
    """From one input's hidden states to its vector."""
    count = len(hidden)
    match mode:
        case "cls":
            vector = hidden[0]
        case "lasttoken":
            vector = hidden[-1]
        case "max":
            vector = hidden.max(axis=0)
        case "mean":
            vector = hidden.sum(axis=0) / count
        case "mean_sqrt_len_tokens":
            vector = hidden.sum(axis=0) / count**0.5
        case "weightedmean":
            weights = np.arange(1, count + 1, dtype=np.float32)[:, None]
            vector = (hidden * weights).sum(axis=0) / weights.sum()
    return np.asarray(vector)
