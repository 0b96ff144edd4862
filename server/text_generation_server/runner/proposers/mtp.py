"""Drafts tokens with the target's own MTP head.

The head's KV cache is one more layer of the target's, so its entries are shared, evicted and saved
with their blocks. An entry needs the target's hidden state, which is gone after the next pass, so
`observe` writes one for every position that the target computes. That takes only the head's input
projections, and neither its attention, its MLP nor the LM head.

The entry at position p is made from token p + 1. So the last entry of a cached prefix is that of
the request which computed it, whose next token may differ. That can change a draft, but no answer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from text_generation_server.backends.base import HostBackend, HostRows
from text_generation_server.backends.cache import Cache
from text_generation_server.backends.specs import Batch, Span
from text_generation_server.layers import Layer, Linear, MoE
from text_generation_server.runner.model import Model
from text_generation_server.runner.slots import Slot


class MtpProposer:
    description = "the checkpoint's MTP head"
    block_bytes = 0
    catches_up = False

    def __init__(self, model: Model) -> None:
        decoder = model.decoder
        assert decoder.mtp is not None
        self._model, self.max_positions = model, model.max_positions
        lm_head, blocks = _active_weights(decoder.head), sum(map(_active_weights, decoder.blocks))
        self.relative_cost = (_active_weights(decoder.mtp) + lm_head) / (blocks + lm_head)

    def compile(
        self, caches: Mapping[str, Cache], num_blocks: int, max_tokens: int, max_outputs: int
    ) -> "CompiledMtpProposer":
        return CompiledMtpProposer(self._model, caches, max_tokens, max_outputs)


class _HiddenState(NamedTuple):
    position: int
    values: HostRows


class CompiledMtpProposer:
    def __init__(
        self, model: Model, caches: Mapping[str, Cache], max_tokens: int, max_outputs: int
    ) -> None:
        """`model` must have been compiled, which gives it its `hidden_states`."""
        backend, head, width = model.backend, model.mtp, model.decoder.embedding.width
        assert isinstance(backend, HostBackend)
        assert head is not None
        self._target_states = model.hidden_states
        self._inputs = np.zeros((max(max_tokens, max_outputs), width), np.float32)
        self._outputs = np.zeros((max_outputs, width), np.float32)
        self._latest: WeakKeyDictionary[Slot, _HiddenState] = WeakKeyDictionary()
        """The target's hidden state at the last position whose next token is known."""
        self._drafted: dict[int, HostRows] = {}
        """The head's output in its last pass, by slot number."""

        def forward(batch: Batch, writes_cache_only: bool) -> Tensor:
            step = replace(model.step(caches, batch), writes_cache_only=writes_cache_only)
            x = head(model.embed(step), backend.from_host(self._inputs, batch), step)
            x = backend.select_outputs(x, batch)
            if writes_cache_only:
                return x
            backend.to_host(x, self._outputs)
            return model.logits(x, step)

        self._write_cache = backend.compile(partial(forward, writes_cache_only=True), max_tokens, 1)
        self._draft = backend.compile(
            partial(forward, writes_cache_only=False), max_outputs, max_outputs
        )

    def observe(self, batch: Batch, slots: Sequence[Slot]) -> None:
        known, first_row = Batch([], [], []), 0
        for span, slot in zip(batch.spans, slots, strict=True):
            # This leaves out rejected drafts, and a last token whose grammar mask came late.
            stop = min(span.stop, len(slot.token_ids) - 1)
            if (count := stop - span.start) > 0:
                states, row = self._target_states[first_row:][:count], len(known.token_ids)
                self._inputs[row : row + count] = states
                self._latest[slot] = _HiddenState(stop - 1, states[-1].copy())
                known.token_ids.extend(slot.token_ids[span.start + 1 : stop + 1])
                known.spans.append(Span(span.start, stop, span.block_table))
            first_row += span.stop - span.start
        if known.spans:
            self._write_cache(known)

    def can_draft(self, slot: Slot) -> bool:
        latest = self._latest.get(slot)
        return latest is not None and latest.position == len(slot.token_ids) - 2

    def draft(self, batch: Batch, slots: Sequence[Slot], depth: int) -> Tensor:
        """Every span is one token with logits. The head takes it at the position before its own."""
        for row, slot in enumerate(slots):
            self._inputs[row] = self._drafted[slot.number] if depth else self._latest[slot].values
        spans = [Span(span.start - 1, span.stop - 1, span.block_table) for span in batch.spans]
        logits = self._draft(batch._replace(spans=spans))
        self._drafted = {slot.number: self._outputs[row] for row, slot in enumerate(slots)}
        return logits


def _active_weights(layer: Layer) -> float:
    """How many weights one token is multiplied by."""
    total = sum(linear.in_features * linear.out_features for linear in layer.walk(Linear))
    idle = (
        (len(moe.experts) - moe.routing.top_k) * _active_weights(moe.experts[0])
        for moe in layer.walk(MoE)
    )
    return total - sum(idle)
