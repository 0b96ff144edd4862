"""One layer of attention on a host backend, with a cache of its own."""

from text_generation_server.backends.cache import CacheSpec
from text_generation_server.backends.specs import Qkv


def paged_attention(backend, spec, num_blocks, sinks=None):
    cache = backend.allocate_cache(CacheSpec(spec), num_blocks)
    sinks = None if sinks is None else backend.constant(sinks)

    def attend(qkv, cos_sin, batch):
        queries = backend.write_cache(spec, backend.rope(spec, Qkv(qkv), cos_sin), cache, batch)
        return backend.attention(spec, queries, cache, batch, sinks=sinks)

    return attend
