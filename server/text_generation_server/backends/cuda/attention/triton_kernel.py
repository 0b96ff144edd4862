"""Paged attention in Triton.

Prefill is compute-bound, and gets tall tiles of queries. Decode is memory-bound and has too few
tokens to fill the device, so each context is split among programs and the results are merged
(split-KV). A mixed step launches both, and each skips the other's spans. The grids depend only on
tensor shapes, as a CUDA graph requires.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.attention import attention_jit
from text_generation_server.backends.cuda.attention.base import AttentionKernel, AttentionMetadata
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.specs import AttentionSpec


class Tiling(NamedTuple):
    tile_rows: int
    """A row is one query head of one token. All rows of a tile share one KV head."""
    tile_keys: int
    num_warps: int
    num_stages: int


class Tilings(NamedTuple):
    prefill: Tiling
    decode: Tiling


TILINGS = {
    (2, 64): Tilings(Tiling(128, 64, 4, 5), Tiling(16, 64, 4, 5)),
    (2, 128): Tilings(Tiling(128, 64, 8, 5), Tiling(16, 64, 4, 5)),
    (2, 256): Tilings(Tiling(64, 32, 8, 3), Tiling(16, 32, 4, 5)),
    (4, 256): Tilings(Tiling(32, 16, 8, 1), Tiling(16, 16, 4, 1)),
}
"""The key is the largest element size in bytes and head size. The first entry that fits is used.

Each stays within the 99 KiB of shared memory that sm_89 gives a program. The block table's
loads take half of the stages, so it takes five to fetch one tile while another is multiplied.
"""

_MAX_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 4
_NO_WINDOW = 2**30


class TritonAttention(AttentionKernel):
    name = "triton"
    block_size = 16

    def refusal(self, spec: AttentionSpec) -> str | None:
        if self._tilings(spec) is None:
            return f"heads of {spec.head_size} do not fit in shared memory"
        return None

    def attend(
        self, spec: AttentionSpec, queries: Tensor, cache: KvCache, batch: AttentionMetadata
    ) -> Tensor:
        tilings, (keys, values) = self._tilings(spec), cache
        assert tilings is not None and keys.is_contiguous() and values.is_contiguous()
        if keys.dtype == torch.float8_e4m3fn and self.target.capability < (8, 9):
            keys, values = keys.view(torch.int8), values.view(torch.int8)
        queries = queries.contiguous()
        output = torch.empty_like(queries)
        spans = len(batch.context_lengths)
        shared = {
            "queries": queries,
            "keys": keys,
            "values": values,
            "query_starts": batch.query_starts,
            "context_lengths": batch.context_lengths,
            "block_tables": batch.block_tables,
            "table_stride": batch.block_tables.stride(0),
            "window": min(spec.window or _NO_WINDOW, _NO_WINDOW),
            "scale": float(spec.scale),
            "soft_cap": spec.soft_cap,
            "kv_heads": spec.kv_heads,
            "group": spec.query_heads // spec.kv_heads,
            "head_size": spec.head_size,
            "block_size": keys.shape[1],
        }
        if batch.max_query_length > 1:
            rows = len(queries) * spec.query_heads // spec.kv_heads
            grid = (rows // tilings.prefill.tile_rows + spans, spec.kv_heads)
            attention_jit.prefill_attention[grid](
                output=output, spans=spans, **shared, **tilings.prefill._asdict()
            )
        only_prefill = len(queries) == spans * batch.max_query_length > spans
        if not only_prefill:
            self._decode(spec, batch, tilings.decode, shared, output)
        return output

    def _tilings(self, spec: AttentionSpec) -> Tilings | None:
        itemsize = max(self.target.dtype.itemsize, self.target.cache_dtype.itemsize)
        for (most_bytes, largest_head), tilings in TILINGS.items():
            if itemsize <= most_bytes and spec.head_size <= largest_head:
                return tilings
        return None

    def _decode(
        self,
        spec: AttentionSpec,
        batch: AttentionMetadata,
        tiling: Tiling,
        shared: dict[str, object],
        output: Tensor,
    ) -> None:
        spans = len(batch.context_lengths)
        tiles = spec.kv_heads * _divide_up(spec.query_heads // spec.kv_heads, tiling.tile_rows)
        longest = min(batch.max_context_length, spec.window or _NO_WINDOW)
        splits = min(
            _divide_up(_PROGRAMS_PER_MULTIPROCESSOR * self.target.multiprocessors, spans * tiles),
            _divide_up(longest, tiling.tile_keys),
            _MAX_SPLITS,
        )
        shape = (spans, spec.query_heads, splits)
        parts = output.new_empty((*shape, spec.head_size), dtype=torch.float32)
        log_totals = output.new_empty(shape, dtype=torch.float32)
        attention_jit.decode_attention[tiles, splits, spans](
            parts=parts, log_totals=log_totals, **shared, **tiling._asdict()
        )
        attention_jit.merge_splits[spec.query_heads, spans](
            parts,
            log_totals,
            batch.query_starts,
            output,
            splits,
            head_size=spec.head_size,
            max_splits=_MAX_SPLITS,
        )


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
