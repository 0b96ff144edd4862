"""Forward passes: decode steps replay a CUDA graph, and all others launch their kernels."""

from collections.abc import Sequence
from functools import partial

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.cuda.choice import describe, require_working
from text_generation_server.backends.cuda.devices import Capture
from text_generation_server.backends.cuda.self_check import require_close
from text_generation_server.backends.cuda.staging import (
    Layout,
    StagedBatch,
    stage,
    table_entries,
    wants_all_rows,
)
from text_generation_server.backends.device import Device
from text_generation_server.backends.specs import Batch, Span


class Passes:
    def __init__(
        self, forward: BatchOperation, device: Device, block_size: int, latest_tokens: Tensor | None
    ) -> None:
        self._forward = forward if latest_tokens is None else _fed(forward, latest_tokens)
        self._device, self._block_size = device, block_size
        self._graphs: list[_Graph] = []  # Smallest first.

    def capture(
        self, capture: Capture, sizes: Sequence[int], max_context: int, dtype: torch.dtype
    ) -> bool:
        """Says whether it worked. If not, there are no graphs: one failure puts all in doubt."""
        graphs = []
        # Largest first, so that the others fit in the memory that it has worked in.
        for size in sorted(sizes, reverse=True):
            entries = table_entries(max_context, self._block_size)
            layout = Layout(size, size, size, entries, self._block_size)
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
        forward: BatchOperation,
        device: Device,
        layout: Layout,
        max_context: int,
        capture: Capture,
    ) -> None:
        self._device, self._layout, self._max_context = device, layout, max_context
        self._packed = device.upload(layout.pack(Batch([], [], [])))
        staged = layout.view(self._packed, 1, max_context, all_outputs=True)
        self._tables = staged.on_device.block_tables
        self._launch = partial(forward, staged)
        self._replay = capture(self._launch)

    def holds(self, batch: Batch) -> bool:
        return len(batch.spans) <= self._layout.spans and _context(batch) <= self._max_context

    def replay(self, batch: Batch) -> Tensor:
        # The graph's tables fit the longest context, and only the part in use is sent.
        entries = table_entries(_context(batch), self._layout.block_size)
        layout = self._layout._replace(entries=entries)
        packed, split = self._device.upload(layout.pack(batch)), layout.tables_offset
        self._packed[:split].copy_(packed[:split])
        self._tables[:, :entries].copy_(packed[split:].view(-1, entries))
        return self._replay()[: len(batch.spans)]

    def check(self, dtype: torch.dtype) -> None:
        """It was captured on padding alone, so whatever it froze shows on a real batch."""
        size = self._layout.spans
        # One sequence in block 0, a position to a row. Rows that share a position are alike.
        positions = [row % min(self._layout.block_size, self._max_context) for row in range(size)]
        spans = [Span(at, at + 1, [0], lora_id=1 - at % 2) for at in positions]
        ids = [(size + position) % 16 for position in positions]
        replayed = self.replay(Batch(ids, spans, list(range(size)))).clone()
        require_close(replayed, self._launch(), dtype, "a pass without the graph")


def useful_sizes(sizes: Sequence[int], num_slots: int) -> list[int]:
    """No batch has more rows than there are slots, so larger graphs shrink to that."""
    return sorted({min(size, num_slots) for size in sizes})


def _fed(forward: BatchOperation, latest_tokens: Tensor) -> BatchOperation:
    def fed_forward(batch: Batch) -> Tensor:
        assert isinstance(batch, StagedBatch)
        fed, slots = StagedBatch([], [], []), (-1 - batch.ids).clamp_(min=0)
        fed.adapters, fed.outputs, fed.on_device = batch.adapters, batch.outputs, batch.on_device
        fed.ids = torch.where(batch.ids < 0, latest_tokens.index_select(0, slots), batch.ids)
        return forward(fed)

    return fed_forward


def _context(batch: Batch) -> int:
    return max(span.stop for span in batch.spans)
