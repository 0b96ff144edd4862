"""Causal self-attention over a paged KV cache. Each shard takes some of the heads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from text_generation_server.backends.cache import CacheSpec
from text_generation_server.backends.specs import AttentionSpec, Qkv
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.partition import Heads, partition_heads
from text_generation_server.layers.base import Forward, Layer, Step
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.norm import Norm
from text_generation_server.layers.rotary import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.layers.bind import Columns, Loader


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    name: str
    spec: AttentionSpec
    in_proj: tuple[Linear, ...]
    """Q, K and V, or one matrix that has the query, key and value of each head in turn."""
    out_proj: Linear
    rope: Rope | None = None
    qk_norm: tuple[Norm, Norm] | None = None
    logits_rows_only: bool = False
    """Whether the output has only the rows of `logits_indices`. All rows are still cached."""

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

    def bind(self, loader: Loader) -> Forward:
        """The result is this shard's term of the output, for an all-reduce to add up."""
        backend, shard = loader.backend, loader.shard
        qkv = list(map(loader.read_columns, self.in_proj, self.in_columns(shard)))
        loader.fused_qkv.append(loader.can_fuse(qkv))
        in_proj, mix = loader.linear(*qkv), self.bind_mix(loader)
        widths = [len(heads.query) * self.spec.head_size for heads in self._heads(shard)]
        out_proj = loader.row_parallel(self.out_proj, widths)

        def forward(x: Tensor, step: Step) -> Tensor:
            heads = mix(in_proj(x, step), step)
            if self.logits_rows_only:
                heads, step = backend.select_outputs(heads, step.batch), step.at_logits()
            return out_proj(heads, step)

        return forward

    def bind_mix(self, loader: Loader) -> Forward:
        """What lies between the projections: from Q, K and V to the heads' outputs."""
        backend, spec = loader.backend, self._own_spec(loader.shard)
        qk_norm = None
        if self.qk_norm:
            (query_gain, _), (key_gain, _) = (norm.read(loader.checkpoint) for norm in self.qk_norm)
            qk_norm = backend.qk_norm(spec, query_gain, key_gain, self.qk_norm[0].epsilon)

        def mix(heads: Tensor, step: Step) -> Tensor:
            qkv, cache = Qkv(qk_norm(heads) if qk_norm else heads), step.caches[self.name]
            if self.rope:
                qkv = backend.rope(spec, qkv, step.cos_sin[self.rope])
            queries = backend.write_cache(spec, qkv, cache, step.batch)
            return backend.attention(spec, queries, cache, step.batch)

        return mix

    def in_columns(self, shard: DistributedInfo) -> list[Columns]:
        """The columns of each of `in_proj` that give the shard's queries, keys and values."""
        own, size = self._heads(shard)[shard.rank], self.spec.head_size
        if len(self.in_proj) == 1:
            starts = [(3 * head + part) * size for part in range(3) for head in own.query]
            return [[start + offset for start in starts for offset in range(size)]]
        query, kv = (slice(heads.start * size, heads.stop * size) for heads in own)
        return [query, kv, kv]

    def _heads(self, shard: DistributedInfo) -> list[Heads]:
        return partition_heads(self.spec.query_heads, self.spec.kv_heads, shard.world_size)

    def _own_spec(self, shard: DistributedInfo) -> AttentionSpec:
        own = self._heads(shard)[shard.rank]
        spec = replace(self.spec, query_heads=len(own.query), kv_heads=len(own.kv))
        return replace(spec, rotary_dim=self.rope.rotary_dim) if self.rope else spec
