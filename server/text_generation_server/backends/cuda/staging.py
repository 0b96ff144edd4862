"""A batch on its way to the device: one array, and so one copy."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from text_generation_server.backends.cuda.kernel import DeviceBatch
from text_generation_server.backends.device import Device
from text_generation_server.backends.specs import Batch

# Triton compiles a kernel anew when a pointer or a stride stops being a multiple of 16.
_ALIGNMENT = 16


class StagedBatch(Batch):
    """A batch as the backend's operations read it. Its lists are empty."""

    ids: Tensor
    adapters: Tensor
    """Each row's."""
    outputs: Tensor | None
    """The rows whose logits are wanted, or None for all."""
    on_device: DeviceBatch


class Layout(NamedTuple):
    """The sizes of the int32 array that holds a batch. The block tables come last."""

    tokens: int
    spans: int
    outputs: int
    entries: int
    """In each block table."""
    block_size: int

    @classmethod
    def of(cls, batch: Batch, block_size: int) -> "Layout":
        # Kernels are spared an empty input: with no output wanted, row 0 is computed and dropped.
        outputs = max(len(batch.logits_indices), 1)
        entries = table_entries(max(span.stop for span in batch.spans), block_size)
        return cls(len(batch.token_ids), len(batch.spans), outputs, entries, block_size)

    @property
    def tables_offset(self) -> int:
        return self._offsets()[-1]

    @property
    def size(self) -> int:
        return self.tables_offset + self.spans * self.entries

    def pack(self, batch: Batch) -> Tensor:
        """Rows and spans beyond the batch's own are padding: position 0, no adapter, not stored."""
        packed = np.zeros(self.size, dtype=np.int32)
        *parts, tables = np.split(packed, self._offsets())
        ids, adapters, positions, slots, starts, lengths, outputs = parts
        tables = tables.reshape(self.spans, self.entries)
        tokens, spans = len(batch.token_ids), len(batch.spans)

        for table, (_, stop, blocks, _) in zip(tables, batch.spans, strict=False):
            count = -(-stop // self.block_size)
            if len(blocks) < count:
                raise ValueError(f"{len(blocks)} blocks cannot hold {stop} positions")
            table[:count] = blocks[:count]
        ids[:tokens] = batch.token_ids
        outputs[: len(batch.logits_indices)] = batch.logits_indices
        lengths[:] = 1
        lengths[:spans] = [span.stop for span in batch.spans]
        counts = np.ones(self.spans, dtype=np.int32)
        counts[:spans] = [span.stop - span.start for span in batch.spans]
        starts[1 : self.spans + 1] = counts.cumsum()

        owners = np.repeat(np.arange(spans), counts[:spans])
        adapters[:tokens] = np.array([span.lora_id for span in batch.spans])[owners]
        positions[:tokens] = np.arange(tokens) + (lengths[:spans] - starts[1 : spans + 1])[owners]
        entries, offsets = np.divmod(positions[:tokens], self.block_size)
        slots[:] = -1
        slots[:tokens] = tables[owners, entries] * self.block_size + offsets
        return torch.from_numpy(packed)

    def view(
        self, packed: Tensor, max_query_length: int, max_context: int, all_outputs: bool
    ) -> StagedBatch:
        """The batch in `packed`, without a copy."""
        *parts, tables = packed.tensor_split(self._offsets())
        ids, adapters, positions, slots, starts, lengths, outputs = (
            part[:length] for part, length in zip(parts, self._lengths(), strict=True)
        )
        tables = tables.view(self.spans, self.entries)
        staged = StagedBatch([], [], [])
        staged.ids, staged.adapters = ids, adapters
        staged.outputs = None if all_outputs else outputs
        staged.on_device = DeviceBatch(
            positions, slots, starts, lengths, tables, max_query_length, max_context
        )
        return staged

    def _lengths(self) -> tuple[int, ...]:
        return *[self.tokens] * 4, self.spans + 1, self.spans, self.outputs

    def _offsets(self) -> list[int]:
        return list(accumulate(map(_aligned, self._lengths())))


def stage(batch: Batch, block_size: int, device: Device) -> StagedBatch:
    layout = Layout.of(batch, block_size)
    return layout.view(
        device.upload(layout.pack(batch)),
        max_query_length=max(span.stop - span.start for span in batch.spans),
        max_context=max(span.stop for span in batch.spans),
        all_outputs=wants_all_rows(batch),
    )


def wants_all_rows(batch: Batch) -> bool:
    return batch.logits_indices == list(range(len(batch.token_ids)))


def table_entries(positions: int, block_size: int) -> int:
    return _aligned(-(-positions // block_size))


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
