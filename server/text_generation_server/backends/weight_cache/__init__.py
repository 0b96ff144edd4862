"""Repacked weights in files, which later starts and other replicas map. See docs/weight-cache.md.

A checkpoint with a cache hands out `CachedWeight`s, which read their values only if the cache's
`Entry` lacks them. `keys` names the entries, and a `Folder` stores them.
"""

from text_generation_server.backends.weight_cache.cache import WeightCache
from text_generation_server.backends.weight_cache.weight import CachedWeight, hadamard_scales

__all__ = ["CachedWeight", "WeightCache", "hadamard_scales"]
