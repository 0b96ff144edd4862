"""Packs a batch into one int32 array, so that it reaches the device in one copy."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from text_generation_server.backends.cuda.attention.base import AttentionMetadata
from text_generation_server.backends.cuda.recurrent.updates import (
    SpanUpdate,
    StateMetadata,
    count_writes,
    flatten_updates,
)
from text_generation_server.backends.device import Device
from text_generation_server.backends.specs import AttentionSpec, Batch

# Triton compiles a kernel anew when a pointer or a stride stops being a multiple of 16.
_ALIGNMENT = 16


class CacheKinds(NamedTuple):
    """What a model has besides a KV cache of whole contexts. Only that much is staged."""

    has_windows: bool = False
    has_states: bool = False


ONLY_KV = CacheKinds()


class DeviceBatch(NamedTuple):
    """What the backend's operations are given in place of a `Batch`. All tensors are int32."""

    token_ids: Tensor
    lora_ids: Tensor
    positions: Tensor
    slot_mapping: Tensor
    """Each token's block * block size + offset, or -1 for a padding row, which is not stored."""
    logits_indices: Tensor | None
    """None means every row."""
    attention: AttentionMetadata
    window_slot_mapping: Tensor
    window_attention: AttentionMetadata
    """These two follow `Span.window_table`, for the layers with a sliding window."""
    states: StateMetadata

    def slots_for(self, spec: AttentionSpec) -> Tensor:
        return self.window_slot_mapping if spec.window else self.slot_mapping

    def attention_for(self, spec: AttentionSpec) -> AttentionMetadata:
        return self.window_attention if spec.window else self.attention


class BatchLayout(NamedTuple):
    """The sizes of the int32 array that holds a batch. The block tables come last."""

    tokens: int
    spans: int
    outputs: int
    entries: int
    """The length of each block table."""
    block_size: int
    has_windows: bool = False
    """Whether the spans' window tables follow their block tables."""
    writes: int = 0
    """How many writes of recurrent states there is room for. With 0, no update is staged."""
    bidirectional_spans: int = 0
    """How many of the batch's spans are bidirectional. With 0, no flags are staged."""

    @property
    def tables_offset(self) -> int:
        return self._offsets()[-1]

    def pack(self, batch: Batch) -> Tensor:
        """Rows and spans beyond the batch's own are padding: position 0, no adapter, not stored.

        Each span of padding has one row while they last, and the final one also has any that are
        left over. Such a span attends to as many positions of block 0 as it has rows.
        """
        packed = np.zeros(self.tables_offset + self._tables * self.entries, dtype=np.int32)
        *parts, tables = np.split(packed, self._offsets())
        *parts, flags = parts
        ids, lora_ids, positions, slots, window_slots, starts, lengths, outputs, *states = parts
        tables = tables.reshape(-1, self.spans, self.entries)
        tokens, spans = len(batch.token_ids), len(batch.spans)

        for index, span in enumerate(batch.spans):
            self._fill_table(tables[0, index], span.block_table, span.stop)
            if self.has_windows:
                self._fill_table(tables[1, index], span.window_table or span.block_table, span.stop)
        ids[:tokens] = batch.token_ids
        outputs[: len(batch.logits_indices)] = batch.logits_indices
        spare_rows, spare_spans = self.tokens - tokens, self.spans - spans
        if spare_rows and not spare_spans:
            raise ValueError(f"{tokens} tokens in {spans} spans cannot be padded to {self}")
        counts = np.zeros(self.spans, dtype=np.int32)
        counts[:spans] = [span.stop - span.start for span in batch.spans]
        counts[spans : spans + spare_rows] = 1
        counts[-1] += max(spare_rows - spare_spans, 0)
        starts[1 : self.spans + 1] = counts.cumsum()
        lengths[: self.spans] = np.maximum(counts, 1)
        lengths[:spans] = [span.stop for span in batch.spans]

        owners = np.repeat(np.arange(spans), counts[:spans])
        lora_ids[:tokens] = np.array([span.lora_id for span in batch.spans])[owners]
        positions[:tokens] = np.arange(tokens) + (lengths[:spans] - starts[1 : spans + 1])[owners]
        entries, offsets = np.divmod(positions[:tokens], self.block_size)
        for mapping, own_tables in zip((slots, window_slots), tables, strict=False):
            mapping[:] = -1
            mapping[:tokens] = own_tables[owners, entries] * self.block_size + offsets
        if self.bidirectional_spans:
            flags[:spans] = [span.is_bidirectional for span in batch.spans]
        if self.writes:
            updates = flatten_updates(batch.spans, counts.tolist())
            for part, values in zip(states, updates, strict=True):
                part[: len(values)] = values
        return torch.from_numpy(packed)

    def view(
        self, packed: Tensor, max_query_length: int, max_context: int, all_outputs: bool
    ) -> DeviceBatch:
        """The batch in `packed`, without a copy."""
        *parts, tables = packed.tensor_split(self._offsets())
        ids, lora_ids, positions, slots, window_slots, starts, lengths, outputs, *states, flags = (
            part[:length] for part, length in zip(parts, self._lengths(), strict=True)
        )
        tables = tables.view(-1, self.spans, self.entries)
        attention = AttentionMetadata(starts, lengths, tables[0], max_query_length, max_context)
        if count := self.bidirectional_spans:
            attention = attention._replace(is_bidirectional=flags, bidirectional_spans=count)
        row_spans, updates, writes = states
        return DeviceBatch(
            ids,
            lora_ids,
            positions,
            slots,
            None if all_outputs else outputs,
            attention,
            window_slots if self.has_windows else slots,
            attention._replace(block_tables=tables[-1]),
            StateMetadata(row_spans, updates.view(-1, len(SpanUpdate._fields)), writes.view(-1, 2)),
        )

    @property
    def _tables(self) -> int:
        return self.spans * (1 + self.has_windows)

    def _fill_table(self, table: NDArray[np.int32], blocks: list[int], positions: int) -> None:
        count = -(-positions // self.block_size)
        if len(blocks) < count:
            raise ValueError(f"{len(blocks)} blocks cannot hold {positions} positions")
        table[:count] = blocks[:count]

    def _lengths(self) -> tuple[int, ...]:
        rows = *[self.tokens] * 4, self.tokens if self.has_windows else 0
        states = self.tokens, self.spans * len(SpanUpdate._fields), 2 * self.writes
        return (
            *rows,
            self.spans + 1,
            self.spans,
            self.outputs,
            *(states if self.writes else [0] * 3),
            self.spans if self.bidirectional_spans else 0,
        )

    def _offsets(self) -> list[int]:
        return list(accumulate(map(_aligned, self._lengths())))


def stage(
    batch: Batch, block_size: int, device: Device, kinds: CacheKinds = ONLY_KV
) -> DeviceBatch:
    context = longest_context(batch)
    # If no logits are wanted, row 0 is computed and dropped, so that no kernel gets an empty input.
    outputs, entries = max(len(batch.logits_indices), 1), table_entries(context, block_size)
    sizes = len(batch.token_ids), len(batch.spans), outputs, entries, block_size
    writes = count_writes(batch.spans) if kinds.has_states else 0
    bidirectional_spans = sum(span.is_bidirectional for span in batch.spans)
    layout = BatchLayout(*sizes, kinds.has_windows, writes, bidirectional_spans)
    longest = max(span.stop - span.start for span in batch.spans)
    return layout.view(device.upload(layout.pack(batch)), longest, context, wants_all_rows(batch))


def longest_context(batch: Batch) -> int:
    return max(span.stop for span in batch.spans)


def wants_all_rows(batch: Batch) -> bool:
    return batch.logits_indices == list(range(len(batch.token_ids)))


def table_entries(positions: int, block_size: int) -> int:
    return _aligned(-(-positions // block_size))


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
