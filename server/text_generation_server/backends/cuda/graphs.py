"""Runs forward passes: as a CUDA graph if one holds the batch, and otherwise kernel by kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.cuda.choice import describe, require_working
from text_generation_server.backends.cuda.deferred import value
from text_generation_server.backends.cuda.devices import Capture
from text_generation_server.backends.cuda.graph_sizes import GraphSize
from text_generation_server.backends.cuda.recurrent.updates import NO_STATE, count_writes
from text_generation_server.backends.cuda.self_check import require_close
from text_generation_server.backends.cuda.staging import (
    ONLY_KV,
    BatchLayout,
    CacheKinds,
    DeviceBatch,
    longest_context,
    stage,
    table_entries,
)
from text_generation_server.backends.device import Device
from text_generation_server.backends.specs import Batch, Span, StateUpdate


class CudaGraphRunner:
    def __init__(
        self,
        forward: BatchOperation,
        device: Device,
        block_size: int,
        latest_tokens: Tensor,
        kinds: CacheKinds = ONLY_KV,
    ) -> None:
        self._forward = partial(_forward_with_latest_tokens, forward, latest_tokens)
        self._device, self._block_size, self._kinds = device, block_size, kinds
        self._graphs: list[_Graph] = []  # In order of preference.

    def capture(
        self, capture: Capture, sizes: Sequence[GraphSize], max_context: int, dtype: torch.dtype
    ) -> bool:
        """Returns whether every graph was captured. After any failure, none of them is used."""
        # All graphs copy their logits here. Each keeping its own would take a gigabyte in all.
        row = self._launch(Batch([0], [Span(0, 1, [0])], [0]))
        logits = row.new_empty(max(size.outputs for size in sizes), row.shape[1])
        graphs = {}
        # The largest goes first, so that the others can reuse its memory pool.
        for size in sorted(sizes, reverse=True):
            try:
                graphs[size] = _Graph(
                    self._forward,
                    self._device,
                    size,
                    self._block_size,
                    self._kinds,
                    max_context,
                    logits,
                    capture,
                )
                graphs[size].check(dtype)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                require_working(self._device, "Capturing a CUDA graph", "--cuda-graphs 0", error)
                step = "a batch" if size.is_decode else "a mixed step"
                logger.warning(
                    f"Decoding without CUDA graphs, which is slower: for {step} of {size.tokens}, "
                    f"{describe(error)}"
                )
                return False
        self._graphs = [graphs[size] for size in sizes]
        return True

    def __call__(self, batch: Batch) -> Tensor:
        graph = next((graph for graph in self._graphs if graph.holds(batch)), None)
        logits = self._launch(batch) if graph is None else graph.replay(batch)
        return logits[: len(batch.logits_indices)]

    def _launch(self, batch: Batch) -> Tensor:
        return self._forward(stage(batch, self._block_size, self._device, self._kinds))


class _Graph:
    """A pass of a fixed size, which reads its batch from a fixed array and writes to `logits`."""

    def __init__(
        self,
        forward: Callable[[DeviceBatch], Tensor],
        device: Device,
        size: GraphSize,
        block_size: int,
        kinds: CacheKinds,
        max_context: int,
        logits: Tensor,
        capture: Capture,
    ) -> None:
        self.size, self._device, self._max_context = size, device, max_context
        # A span of padding may be longer than a request may be.
        bound = max(max_context, size.max_query_length)
        entries = table_entries(bound, block_size)
        sizes = size.tokens, size.spans, size.outputs, entries, block_size
        # Every span writes its own state, and there is room for a checkpoint after each token.
        writes = size.spans + size.tokens if kinds.has_states else 0
        self._layout = layout = BatchLayout(*sizes, kinds.has_windows, writes)
        self._packed = device.upload(layout.pack(Batch([], [], [])))
        staged = layout.view(self._packed, size.max_query_length, bound, all_outputs=size.is_decode)
        self._tables = self._packed[layout.tables_offset :].view(-1, entries)
        self._launch = launch = partial(forward, staged)
        self._replay = capture(lambda: logits[: size.outputs].copy_(launch()))

    def holds(self, batch: Batch) -> bool:
        if not self.size.holds(batch) or longest_context(batch) > self._max_context:
            return False
        return not self._layout.writes or count_writes(batch.spans) <= self._layout.writes

    def replay(self, batch: Batch) -> Tensor:
        """The batch's logits, followed by those of padding."""
        # The graph's tables fit the longest context, and only the part in use is sent.
        context = max(longest_context(batch), self.size.max_query_length)
        layout = self._layout._replace(entries=table_entries(context, self._layout.block_size))
        packed, split = self._device.upload(layout.pack(batch)), layout.tables_offset
        self._packed[:split].copy_(packed[:split])
        self._tables[:, : layout.entries].copy_(packed[split:].view(-1, layout.entries))
        return self._replay()

    def check(self, dtype: torch.dtype) -> None:
        """The capture saw only padding, so a token or a position that it baked in is now wrong.

        The plain pass has the same padding. Without it, other tiles would round differently, and
        a sound graph of a deep model could fail.
        """
        batch = _trial_batch(self.size, min(self._layout.block_size, self._max_context))
        rows = len(batch.logits_indices)
        replayed = self.replay(batch)[:rows]
        require_close(replayed, self._launch()[:rows], dtype, "a pass without the graph")


def _trial_batch(size: GraphSize, positions: int) -> Batch:
    """A batch that fills the graph's spans from one sequence of `positions` tokens in block 0.

    Rows at one position are identical, so it does not matter which of them the cache keeps. The
    spans start from recurrent state 0 and write none, so that a second pass gives the same result.
    """
    span = partial(Span, block_table=[0], state=StateUpdate(own=NO_STATE, restored=0))
    chunk = 0 if size.is_decode else min(positions, size.tokens) // 2
    spans = [span(0, chunk, lora_id=1)] if chunk else []
    while len(spans) < (size.spans if size.is_decode else min(size.spans - 1, size.tokens - chunk)):
        position = chunk + len(spans) % (positions - chunk)
        spans.append(span(position, position + 1, lora_id=1 - position % 2))
    # The ids differ from graph to graph, so that what another one cached cannot pass for them.
    ids = [
        (size.tokens + size.spans + at) % 15
        for each in spans
        for at in range(each.start, each.stop)
    ]
    return Batch(ids, spans, list(range(len(ids)))[-size.outputs :])


def _forward_with_latest_tokens(
    forward: BatchOperation, latest_tokens: Tensor, batch: DeviceBatch
) -> Tensor:
    """Runs the pass, with each `token_placeholder` replaced by its slot's latest token."""
    ids = batch.token_ids
    latest = latest_tokens.index_select(0, (-1 - ids).clamp_(min=0))
    resolved = batch._replace(token_ids=torch.where(ids < 0, latest, ids))
    return value(forward(cast(Batch, resolved)))
