"""The one place that sizes and allocates caches, from what each layer says that it keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from text_generation_server.backends.specs import AttentionSpec

if TYPE_CHECKING:
    from text_generation_server.backends.base import Backend

Cache: TypeAlias = Any
"""One layer's cache, in a layout that only the backend which allocated it knows."""


@dataclass(frozen=True)
class CacheSpec:
    """A paged KV cache, with a key and a value for each position and KV head."""

    attention: AttentionSpec

    @property
    def values_per_token(self) -> int:
        return 2 * self.attention.kv_heads * self.attention.head_size


@dataclass(frozen=True)
class CacheConfig:
    """All the caches of one shard. A block number stands for that block in each of them."""

    backend: Backend
    specs: Mapping[str, CacheSpec]
    """By the name of the layer."""

    @property
    def block_bytes(self) -> int:
        return sum(map(self.backend.cache_block_bytes, self.specs.values()))

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.backend.block_size)

    def allocate(self, num_blocks: int) -> dict[str, Cache]:
        allocate = self.backend.allocate_cache
        return {name: allocate(spec, num_blocks) for name, spec in self.specs.items()}
