"""Paged attention in Triton.

Prefill is compute-bound, and gets tall tiles of queries. Decode is memory-bound and has too few
tokens to fill the device, so each context is split among programs (split-KV), of which the last
merges the results. A mixed step launches both kernels, and each skips the other's spans. The grids
depend only on tensor shapes, as a CUDA graph requires.

A batch with bidirectional spans has a prefill binary of its own, so that others pay nothing for
them. Decode needs none, since a span of one token has no later ones.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.attention import attention_jit
from text_generation_server.backends.cuda.attention.base import AttentionKernel, AttentionMetadata
from text_generation_server.backends.cuda.attention.tilings import (
    LARGEST_ROPE_PART,
    LARGEST_VALUE,
    decode_tiling,
    prefill_tiling,
)
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.specs import AttentionSpec

_MAX_SPLITS = 32
# A decode step splits its contexts until it has this many warps for each multiprocessor.
_WARPS_PER_MULTIPROCESSOR = 16
# No decode tiling has more rows than this for each of its warps.
_ROWS_PER_WARP = 4
_NO_WINDOW = 2**30


class _Scratch(NamedTuple):
    """This is allocated once, since graphs keep its addresses. Layers on one stream share it."""

    parts: Tensor
    log_totals: Tensor
    arrivals: Tensor


class TritonAttention(AttentionKernel):
    name = "triton"
    block_size = 16

    def refusal(self, spec: AttentionSpec) -> str | None:
        rope_size = spec.head_size - spec.value_size
        if spec.value_size > LARGEST_VALUE or rope_size > LARGEST_ROPE_PART:
            return f"heads of {spec.head_size} do not fit in shared memory"
        for size in (spec.head_size, spec.value_size):
            if self._lacks_conversion and size % 4:
                return f"it reads e4m3 four bytes at a time, and a head has {size}"
        return None

    def attend(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: KvCache,
        batch: AttentionMetadata,
        sinks: Tensor | None = None,
    ) -> Tensor:
        keys, values = cache
        assert keys.is_contiguous() and (spec.latent_size or values.is_contiguous())
        if self._lacks_conversion:
            keys, values = keys.view(torch.int8), values.view(torch.int8)
        queries = queries.contiguous()
        output = queries.new_empty(len(queries), spec.query_heads, spec.value_size)
        beta, period = spec.temperature or (None, None)
        shared: dict[str, object] = {
            "queries": queries,
            "keys": keys,
            "values": None if spec.latent_size else values,
            "sinks": sinks,
            "output": output,
            "query_starts": batch.query_starts,
            "context_lengths": batch.context_lengths,
            "block_tables": batch.block_tables,
            "table_stride": batch.block_tables.stride(0),
            "window": min(spec.window or _NO_WINDOW, _NO_WINDOW),
            "scale": float(spec.scale),
            "beta": None if beta is None else float(beta),
            "period": period,
            "soft_cap": spec.soft_cap,
            "kv_heads": spec.kv_heads,
            "group": spec.query_heads // spec.kv_heads,
            "head_size": spec.head_size,
            "value_size": spec.value_size,
            "block_size": keys.shape[1],
        }
        # The bound may be loose, so it can rule out long spans but never spans of one token.
        if batch.max_query_length > 1:
            self._prefill(spec, batch, len(queries), shared)
        self._decode(spec, batch, shared)
        return output

    @property
    def _lacks_conversion(self) -> bool:
        return self.target.cache_dtype == torch.float8_e4m3fn and self.target.capability < (8, 9)

    @property
    def _decode_warps(self) -> int:
        return _WARPS_PER_MULTIPROCESSOR * self.target.multiprocessors

    @cached_property
    def _scratch(self) -> _Scratch:
        # Only a grid of fewer warps is split, and its splits round up to less than twice as many.
        device, rows = self.target.device, 2 * self._decode_warps * _ROWS_PER_WARP
        return _Scratch(
            torch.empty(rows * LARGEST_VALUE, dtype=torch.float32, device=device),
            torch.empty(rows, dtype=torch.float32, device=device),
            torch.zeros(self._decode_warps, dtype=torch.int32, device=device),
        )

    def _prefill(
        self, spec: AttentionSpec, batch: AttentionMetadata, tokens: int, shared: dict[str, object]
    ) -> None:
        spans, tiling = len(batch.context_lengths), prefill_tiling(self.target, spec)
        rows = tokens * spec.query_heads // spec.kv_heads
        attention_jit.prefill_attention[rows // tiling.tile_rows + spans, spec.kv_heads](
            spans=spans, is_bidirectional=batch.bidirectional_in(spec), **shared, **tiling._asdict()
        )

    def _decode(
        self, spec: AttentionSpec, batch: AttentionMetadata, shared: dict[str, object]
    ) -> None:
        spans, group = len(batch.context_lengths), spec.query_heads // spec.kv_heads
        tiling = decode_tiling(self.target, spec)
        assert tiling.tile_rows <= _ROWS_PER_WARP * tiling.num_warps
        tiles = spec.kv_heads * _divide_up(group, tiling.tile_rows)
        longest = min(batch.max_context_length, spec.window or _NO_WINDOW)
        splits = min(
            _divide_up(self._decode_warps, spans * tiles * tiling.num_warps),
            _divide_up(longest, tiling.tile_keys),
            _MAX_SPLITS,
        )
        attention_jit.decode_attention[tiles, splits, spans](
            **self._scratch._asdict(), **shared, **tiling._asdict()
        )


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
