"""Causal self-attention over a paged KV cache. Each shard takes some of the heads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from text_generation_server.backends.cache import CacheSpec
from text_generation_server.backends.specs import AttentionSpec, Qkv
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.partition import Heads, partition_heads
from text_generation_server.layers.base import Forward, Step, Vector
from text_generation_server.layers.mixer import Mixer
from text_generation_server.layers.norm import Norm
from text_generation_server.layers.rotary import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.layers.bind import Columns, Loader, Projection


@dataclass(frozen=True, eq=False)
class Attention(Mixer):
    """`in_proj` is Q, K and V, or one matrix with the query, key and value of each head in turn."""

    spec: AttentionSpec
    rope: Rope | None = None
    qk_norm: tuple[Norm, Norm] | None = None
    sinks: Vector | None = None
    """A logit for each head that takes a share of the softmax, and has no value."""
    is_gated: bool = False
    """Whether Q follows each head's query with a gate, whose sigmoid multiplies its output."""

    def with_qk_norm(self, epsilon: float, offset: float = 0.0) -> Attention:
        query, key = (
            Norm(
                f"{self.name}.{name}", self.spec.head_size, epsilon, offset=offset, is_per_head=True
            )
            for name in ("q_norm", "k_norm")
        )
        return replace(self, qk_norm=(query, key))

    def cache_specs(self, shard: DistributedInfo) -> dict[str, CacheSpec]:
        return {self.name: CacheSpec(self._own_spec(shard))}

    def read_in_proj(self, loader: Loader) -> list[Projection]:
        qkv = super().read_in_proj(loader)
        loader.fused_qkv.append(loader.can_fuse(qkv))
        return qkv

    def bind_mix(self, loader: Loader) -> Forward:
        attend = self._bind_attend(loader)
        if not self.is_gated:
            return attend
        backend, spec = loader.backend, self._own_spec(loader.shard)
        gates = spec.query_heads * spec.head_size
        width = 2 * gates + 2 * spec.kv_heads * spec.head_size

        def mix(x: Tensor, step: Step) -> Tensor:
            heads = attend(backend.columns(x, gates, width), step)
            if step.writes_cache_only:
                return heads
            return backend.gate("sigmoid", backend.columns(x, 0, gates), heads)

        return mix

    def _bind_attend(self, loader: Loader) -> Forward:
        """From Q, K and V to the heads' outputs."""
        backend, spec = loader.backend, self._own_spec(loader.shard)
        qk_norm = None
        if self.qk_norm:
            (query_gain, _), (key_gain, _) = (norm.read(loader.checkpoint) for norm in self.qk_norm)
            qk_norm = backend.qk_norm(spec, query_gain, key_gain, self.qk_norm[0].epsilon)
        attention = backend.attention
        if self.sinks:
            own = self._heads(loader.shard)[loader.shard.rank].query
            sinks = backend.constant(self.sinks.read(loader.checkpoint)[own.start : own.stop])
            attention = partial(attention, sinks=sinks)

        def attend(heads: Tensor, step: Step) -> Tensor:
            qkv, cache = Qkv(qk_norm(heads) if qk_norm else heads), step.caches[self.name]
            if self.rope:
                qkv = backend.rope(spec, qkv, step.cos_sin[self.rope])
            queries = backend.write_cache(spec, qkv, cache, step.batch)
            if step.writes_cache_only:
                return queries
            return attention(spec, queries, cache, step.batch)

        return attend

    def in_columns(self, shard: DistributedInfo) -> list[Columns]:
        """Any gates come first, and then the queries, the keys and the values."""
        own, size = self._heads(shard)[shard.rank], self.spec.head_size
        if len(self.in_proj) == 1:
            starts = [(3 * head + part) * size for part in range(3) for head in own.query]
            return [[start + offset for start in starts for offset in range(size)]]
        query, kv = (slice(heads.start * size, heads.stop * size) for heads in own)
        if self.is_gated:
            starts = [(2 * head + part) * size for part in (1, 0) for head in own.query]
            return [[start + offset for start in starts for offset in range(size)], kv, kv]
        return [query, kv, kv]

    def mix_widths(self, shard: DistributedInfo) -> list[int]:
        return [len(heads.query) * self.spec.head_size for heads in self._heads(shard)]

    def _heads(self, shard: DistributedInfo) -> list[Heads]:
        return partition_heads(self.spec.query_heads, self.spec.kv_heads, shard.world_size)

    def _own_spec(self, shard: DistributedInfo) -> AttentionSpec:
        own = self._heads(shard)[shard.rank]
        spec = replace(self.spec, query_heads=len(own.query), kv_heads=len(own.kv))
        spec = replace(spec, has_sinks=self.sinks is not None)
        return replace(spec, rotary_dim=self.rope.rotary_dim) if self.rope else spec
