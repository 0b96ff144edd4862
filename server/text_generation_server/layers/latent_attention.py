"""Multi-head latent attention (MLA), from DeepSeek-V2. Each shard takes some of the heads.

A token has one small latent `c`, and one RoPE key that all heads share. Head h's key is that RoPE
key beside `c @ K[h]`, and its value is `c @ V[h]`. Both are linear in `c`, so K is absorbed into
the query and V is applied after the softmax:

    score  = q_rope · k_rope + (q_nope @ K[h].T) · c
    output = sum(softmax(scores) * c) @ V[h]

That is attention with one KV head, `[k_rope, c]`, which is all that the cache holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from text_generation_server.backends.cache import CacheSpec
from text_generation_server.backends.specs import AttentionSpec, Qkv
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.partition import partition
from text_generation_server.layers.base import Forward, Layer, Step
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.mixer import Mixer
from text_generation_server.layers.norm import Norm
from text_generation_server.layers.rotary import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.layers.bind import Columns, Loader, Projection


@dataclass(frozen=True, eq=False)
class KvUpProjection(Layer):
    """K and V of every head. They are used transposed or head by head, so they are dequantized."""

    whole: Linear
    """From the latent to each head's key and value in turn. Adapters name this module."""
    nope_size: int
    """The part of a key that RoPE leaves alone."""
    value_size: int
    stored_apart: tuple[Linear, Linear] | None = None
    """What GGUF has in place of `whole`: each head's K transposed, and each head's V."""

    def children(self) -> Iterator[Layer]:
        return iter(self.stored_apart or (self.whole,))

    def bind(self, loader: Loader, heads: range, rope_size: int) -> tuple[Forward, Forward]:
        """What absorbs K into queries of `[q_rope, q_nope]`, and what applies V."""
        from text_generation_server.layers import head_linear  # It imports torch.

        keys, values = self._read(loader, heads)
        key_loras, value_loras = {}, {}
        for lora_id, _, a, b in loader.loras(self.whole):
            b_keys, b_values = self._by_head(b[:, _columns(heads, self._width)])
            a = a.expand(len(heads), -1, -1)
            key_loras[lora_id], value_loras[lora_id] = (b_keys.mT, a.mT), (a, b_values)
        absorb = head_linear.bind(loader.backend, keys.mT, key_loras, passed=rope_size)
        return absorb, head_linear.bind(loader.backend, values, value_loras)

    def _read(self, loader: Loader, heads: range) -> tuple[Tensor, Tensor]:
        """K as [heads, latent, nope_size], and V as [heads, latent, value_size]."""
        if self.stored_apart is None:
            return self._by_head(loader.read_dense(self.whole, _columns(heads, self._width)))
        (keys, values), latent = self.stored_apart, self.whole.in_features
        return (
            _heads_first(loader.read_dense(keys, _columns(heads, latent)), latent).mT,
            _heads_first(
                loader.read_dense(values, _columns(heads, self.value_size)), self.value_size
            ),
        )

    def _by_head(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        heads = _heads_first(matrix, self._width)
        return heads[..., : self.nope_size], heads[..., self.nope_size :]

    @property
    def _width(self) -> int:
        return self.nope_size + self.value_size


@dataclass(frozen=True, eq=False)
class LatentAttention(Mixer):
    """`in_proj` gives the queries or their latent, and then the KV latent beside the RoPE key."""

    spec: AttentionSpec
    """That of the absorbed form."""
    rope: Rope
    is_rope_interleaved: bool
    """Whether RoPE pairs neighbouring elements. Reading the even ones first undoes that."""
    kv_norm: Norm
    kv_up: KvUpProjection
    query_up: tuple[Norm, Linear] | None = None
    """From the queries' latent to the queries, if they have one."""

    def cache_specs(self, shard: DistributedInfo) -> dict[str, CacheSpec]:
        """Every shard has the whole cache, since its one head cannot be divided."""
        return {self.name: CacheSpec(self._own_spec(shard))}

    def read_in_proj(self, loader: Loader) -> list[Projection]:
        projections = super().read_in_proj(loader)
        loader.fused_qkv.append(loader.can_fuse(projections))
        return projections

    def in_columns(self, shard: DistributedInfo) -> list[Columns]:
        queries: Columns = slice(None) if self.query_up else self._query_columns(shard)
        return [queries, self._rope_first(0, self.spec.latent_size)]

    def bind_mix(self, loader: Loader) -> Forward:
        backend, shard, rope_size = loader.backend, loader.shard, self.rope.head_size
        spec, kv_norm = self._own_spec(shard), self.kv_norm.bind(loader)
        query_width, query_up = self._bind_query_up(loader)
        absorb, value_up = self.kv_up.bind(loader, self._heads(shard)[shard.rank], rope_size)
        latent_start = query_width + rope_size

        def mix(x: Tensor, step: Step) -> Tensor:
            queries = absorb(query_up(backend.columns(x, 0, query_width), step), step)
            rope_key = backend.columns(x, query_width, latent_start)
            latent = kv_norm(backend.columns(x, latent_start, latent_start + spec.latent_size))
            qkv = Qkv(backend.concat([queries, rope_key, latent]))
            qkv, cache = backend.rope(spec, qkv, step.cos_sin[self.rope]), step.caches[self.name]
            queries = backend.write_cache(spec, qkv, cache, step.batch)
            if step.writes_cache_only:
                return queries
            return value_up(backend.attention(spec, queries, cache, step.batch), step)

        return mix

    def mix_widths(self, shard: DistributedInfo) -> list[int]:
        return [len(heads) * self.kv_up.value_size for heads in self._heads(shard)]

    def _bind_query_up(self, loader: Loader) -> tuple[int, Forward]:
        """The width of the first of `in_proj`, and what makes the shard's queries of it."""
        columns = self._query_columns(loader.shard)
        if self.query_up is None:
            return len(columns), lambda x, _: x
        norm, up = self.query_up
        normalize, project = norm.bind(loader), loader.column_parallel(up, columns)
        return norm.size, lambda x, step: project(normalize(x), step)

    def _query_columns(self, shard: DistributedInfo) -> list[int]:
        nope_size, heads = self.kv_up.nope_size, self._heads(shard)[shard.rank]
        starts = (head * (nope_size + self.rope.head_size) for head in heads)
        return [column for start in starts for column in self._rope_first(start, nope_size)]

    def _rope_first(self, start: int, nope_size: int) -> list[int]:
        """A head's columns. Checkpoints put the RoPE part last, and backends want it first."""
        rope = range(start + nope_size, start + nope_size + self.rope.head_size)
        pairs = [*rope[::2], *rope[1::2]] if self.is_rope_interleaved else rope
        return [*pairs, *range(start, rope.start)]

    def _heads(self, shard: DistributedInfo) -> list[range]:
        return partition(self.spec.query_heads, shard.world_size)

    def _own_spec(self, shard: DistributedInfo) -> AttentionSpec:
        heads = len(self._heads(shard)[shard.rank])
        return replace(self.spec, query_heads=heads, rotary_dim=self.rope.rotary_dim)


def _columns(heads: range, width: int) -> slice:
    return slice(heads.start * width, heads.stop * width)


def _heads_first(matrix: Tensor, width: int) -> Tensor:
    """From [inputs, heads * width] to [heads, inputs, width]."""
    return matrix.reshape(len(matrix), -1, width).transpose(0, 1)
