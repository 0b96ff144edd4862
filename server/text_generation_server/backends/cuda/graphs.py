"""Runs forward passes. Decode steps replay a CUDA graph, and all others launch their kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.cuda.choice import describe, require_working
from text_generation_server.backends.cuda.devices import Capture
from text_generation_server.backends.cuda.self_check import require_close
from text_generation_server.backends.cuda.staging import (
    BatchLayout,
    DeviceBatch,
    longest_context,
    stage,
    table_entries,
    wants_all_rows,
)
from text_generation_server.backends.device import Device
from text_generation_server.backends.specs import Batch, Span


class CudaGraphRunner:
    def __init__(
        self, forward: BatchOperation, device: Device, block_size: int, latest_tokens: Tensor
    ) -> None:
        self._forward = partial(_forward_with_latest_tokens, forward, latest_tokens)
        self._device, self._block_size = device, block_size
        self._graphs: list[_Graph] = []  # Smallest first.

    def capture(
        self, capture: Capture, sizes: Sequence[int], max_context: int, dtype: torch.dtype
    ) -> bool:
        """Returns whether every graph was captured. After any failure, none of them is used."""
        graphs = []
        # The largest goes first, so that the others can reuse its memory pool.
        for size in sorted(sizes, reverse=True):
            entries = table_entries(max_context, self._block_size)
            layout = BatchLayout(size, size, size, entries, self._block_size)
            try:
                graphs.append(_Graph(self._forward, self._device, layout, max_context, capture))
                graphs[-1].check(dtype)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                require_working(self._device, "Capturing a CUDA graph", "--cuda-graphs 0", error)
                logger.warning(
                    f"Decoding without CUDA graphs, which is slower: for a batch of {size}, "
                    f"{describe(error)}"
                )
                return False
        self._graphs = graphs[::-1]
        return True

    def __call__(self, batch: Batch) -> Tensor:
        if len(batch.token_ids) == len(batch.spans) and wants_all_rows(batch):
            for graph in self._graphs:
                if graph.holds(batch):
                    return graph.replay(batch)
        logits = self._forward(stage(batch, self._block_size, self._device))
        return logits[: len(batch.logits_indices)]


class _Graph:
    """A decode pass over a fixed number of rows, which reads its batch from a fixed array."""

    def __init__(
        self,
        forward: Callable[[DeviceBatch], Tensor],
        device: Device,
        layout: BatchLayout,
        max_context: int,
        capture: Capture,
    ) -> None:
        self._device, self._layout, self._max_context = device, layout, max_context
        self._packed = device.upload(layout.pack(Batch([], [], [])))
        staged = layout.view(self._packed, 1, max_context, all_outputs=True)
        self._tables = staged.attention.block_tables
        self._launch = partial(forward, staged)
        self._replay = capture(self._launch)

    def holds(self, batch: Batch) -> bool:
        has_room = len(batch.spans) <= self._layout.spans
        return has_room and longest_context(batch) <= self._max_context

    def replay(self, batch: Batch) -> Tensor:
        # The graph's tables fit the longest context, and only the part in use is sent.
        entries = table_entries(longest_context(batch), self._layout.block_size)
        layout = self._layout._replace(entries=entries)
        packed, split = self._device.upload(layout.pack(batch)), layout.tables_offset
        self._packed[:split].copy_(packed[:split])
        self._tables[:, :entries].copy_(packed[split:].view(-1, entries))
        return self._replay()[: len(batch.spans)]

    def check(self, dtype: torch.dtype) -> None:
        """The capture saw only padding, so any value that it baked in is wrong for a real batch."""
        size = self._layout.spans
        # The rows are positions of one sequence in block 0. Rows at one position are identical.
        positions = [row % min(self._layout.block_size, self._max_context) for row in range(size)]
        spans = [Span(at, at + 1, [0], lora_id=1 - at % 2) for at in positions]
        ids = [(size + position) % 16 for position in positions]
        replayed = self.replay(Batch(ids, spans, list(range(size)))).clone()
        require_close(replayed, self._launch(), dtype, "a pass without the graph")


def _forward_with_latest_tokens(
    forward: BatchOperation, latest_tokens: Tensor, batch: DeviceBatch
) -> Tensor:
    """Runs the pass, with each `token_placeholder` replaced by its slot's latest token."""
    ids = batch.token_ids
    latest = latest_tokens.index_select(0, (-1 - ids).clamp_(min=0))
    return forward(cast(Batch, batch._replace(token_ids=torch.where(ids < 0, latest, ids))))
