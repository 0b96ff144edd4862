"""The one place that sizes and allocates caches, from what each layer says that it keeps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from text_generation_server.backends.specs import AttentionSpec, StateSpec
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.backends.base import Backend

Cache: TypeAlias = Any
"""One layer's cache, in a layout that only the backend which allocated it knows."""

QUANTIZED_BITS = {"int8": (8, 8), "int4": (5, 4)}
"""The bits of a key's and of a value's elements, for each `--kv-cache-dtype` of the CPU."""

_SCALE_BYTES = 3
"""Of a quantized key and its value together."""


@dataclass(frozen=True)
class CacheSpec:
    """A paged KV cache, with a key and a value for each position and KV head."""

    attention: AttentionSpec

    @property
    def values_per_token(self) -> int:
        spec = self.attention
        return (1 if spec.latent_size else 2) * spec.kv_heads * spec.head_size

    @property
    def can_be_quantized(self) -> bool:
        return not self.attention.latent_size

    def quantized_bytes_per_token(self, kv_cache_dtype: str) -> int:
        bits = sum(QUANTIZED_BITS[kv_cache_dtype]) * padded_head_size(self.attention.head_size)
        return self.attention.kv_heads * (bits // 8 + _SCALE_BYTES)


def padded_head_size(size: int) -> int:
    """A quantized cache pads a head with zeros, to whole blocks of the integer dot product."""
    return -(-size // 32) * 32


def check_cache_dtype(kv_cache_dtype: str | None, specs: Iterable[CacheSpec]) -> None:
    if kv_cache_dtype in QUANTIZED_BITS and not all(spec.can_be_quantized for spec in specs):
        raise UserError(
            f"--kv-cache-dtype {kv_cache_dtype} does not support this model's latent attention "
            "(MLA), whose cache is already compressed; leave the flag out"
        )


class CacheSizes(NamedTuple):
    """The arguments of `CacheConfig.allocate`."""

    num_blocks: int
    num_states: int = 1
    ring_size: int = 1
    num_window_blocks: int = 0
    """0 where the layers with a sliding window use the same block tables as the others."""


@dataclass(frozen=True)
class CacheConfig:
    """All the caches of one shard.

    They form up to three pools: blocks, the blocks of layers with a sliding window, and recurrent
    states. A number stands for that block or state in every layer of its pool.
    """

    backend: Backend
    specs: Mapping[str, CacheSpec]
    """By the name of the layer."""
    states: Mapping[str, StateSpec] = field(default_factory=dict)

    @property
    def block_bytes(self) -> int:
        """One block in every layer, whatever its pool."""
        return sum(map(self.backend.cache_block_bytes, self.specs.values()))

    @property
    def window(self) -> int:
        """The widest sliding window, or 0 if no layer has one."""
        return max((spec.attention.window or 0 for spec in self.specs.values()), default=0)

    @property
    def window_block_bytes(self) -> int:
        """The part of `block_bytes` that the layers with a sliding window take."""
        sliding = (spec for spec in self.specs.values() if spec.attention.window)
        return sum(map(self.backend.cache_block_bytes, sliding))

    def state_bytes(self, ring_size: int) -> int:
        return sum(self.backend.state_bytes(spec, ring_size) for spec in self.states.values())

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.backend.block_size)

    def allocate(
        self, num_blocks: int, num_states: int = 1, ring_size: int = 1, num_window_blocks: int = 0
    ) -> dict[str, Cache]:
        backend, caches = self.backend, {}
        for name, spec in self.specs.items():
            count = num_window_blocks if spec.attention.window else 0
            caches[name] = backend.allocate_cache(spec, count or num_blocks)
        for name, state in self.states.items():
            caches[name] = backend.allocate_states(state, num_states, ring_size)
        return caches
