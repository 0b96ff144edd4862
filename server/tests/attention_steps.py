"""Steps for the CUDA backend's attention kernels, with the reference backend's answers."""

from itertools import accumulate
from types import SimpleNamespace

import torch

from bidirectional_spans import cut_into_spans, masked_attention
from text_generation_server.backends.cuda.attention.base import AttentionMetadata
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.cuda.staging import stage
from text_generation_server.backends.reference import attend
from text_generation_server.backends.specs import AttentionSpec, Batch

# Spans as (cached positions, new tokens).
DECODE = [(0, 1), (63, 1), (64, 1), (300, 1)]
MIXED = [(70, 1), (0, 37), (0, 1), (250, 19), (5, 2), (129, 1)]
# The first span starts inside an image. Two images touch, and one has a single token.
IMAGES = [(10, 40), (45, 150), (150, 153), (160, 161)]
IMAGE_CUTS = [32, 40, 45, 150, 153, 160, 161, 162]

# The weights and the result are each rounded once, and the values reach about 4.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4 * 2**-10, torch.bfloat16: 4 * 2**-7}


def spec_of(query_heads, kv_heads, head_size, window=None, soft_cap=None, **more):
    scale = head_size**-0.5
    return AttentionSpec(query_heads, kv_heads, head_size, scale, window, soft_cap, **more)


def values_of(spec, keys, values):
    return keys[..., -spec.latent_size :] if spec.latent_size else values


def assert_matches_reference(
    kernel,
    spec,
    spans,
    block_size=None,
    max_context_length=None,
    spoil_in_blocks=False,
    max_query_length=None,
    query_size=1.0,
):
    """Returns the kernel's result. Blocks are shuffled, and unused positions hold NaN or infinity.

    So do those that have left every query's window, or with `spoil_in_blocks` only whole blocks.
    """
    torch.manual_seed(0)
    target, block_size = kernel.target, block_size or max(kernel.block_size, 16)
    contexts, lengths = [sum(span) for span in spans], [new for _, new in spans]
    entries = max(contexts) // block_size + 2
    tables = torch.randperm(len(spans) * entries).view(len(spans), entries)
    cache = torch.full((2, tables.numel() * block_size, spec.kv_heads, spec.head_size), torch.nan)
    cache[:, ::2] = torch.inf

    sinks = 3 + 2 * torch.randn(spec.query_heads) if spec.has_sinks else None
    queries, expected = [], []
    for (cached, new), table in zip(spans, tables, strict=True):
        history = torch.arange(cached + new)
        places = table[history // block_size] * block_size + history % block_size
        q = query_size * torch.randn(new, spec.query_heads, spec.head_size)
        q = q.to(target.dtype).float()
        kv = torch.randn(2, len(history), spec.kv_heads, spec.head_size)
        kv = kv.to(target.dtype).to(target.cache_dtype).float()
        first_seen = max(0, cached + 1 - (spec.window or len(history)))
        first_seen -= first_seen % block_size if spoil_in_blocks else 0
        cache[:, places[first_seen:]] = kv[:, first_seen:]
        queries.append(q)
        expected.append(attend(spec, q, kv[0], values_of(spec, *kv), sinks))

    fields = ([0, *accumulate(lengths)], contexts, tables.tolist())
    batch = AttentionMetadata(
        *(torch.tensor(field, dtype=torch.int32, device=target.device) for field in fields),
        max_query_length or max(lengths),
        max_context_length or max(contexts),
    )
    keys, values = cache.unflatten(1, (-1, block_size)).to(target.cache_dtype).to(target.device)
    queries = torch.cat(queries).to(target.device, target.dtype)
    cache = KvCache(keys, values_of(spec, keys, values))
    actual = kernel.attend(spec, queries, cache, batch, target.floats(sinks))
    assert actual.dtype == target.dtype
    tolerance = TOLERANCES[target.dtype]
    torch.testing.assert_close(actual.cpu().float(), torch.cat(expected), atol=tolerance, rtol=0)
    return actual


def assert_matches_mask(kernel, spec, cuts, images):
    """Stages one sequence as a span between each two `cuts`, and returns the kernel's result."""
    target, block_size, length = kernel.target, max(kernel.block_size, 16), cuts[-1]
    heads = spec.query_heads + 2 * spec.kv_heads
    qkv = torch.randn(length, heads, spec.head_size, generator=torch.Generator().manual_seed(0))
    qkv = qkv.to(target.dtype)
    queries, *kv = qkv.to(target.device).split([spec.query_heads, spec.kv_heads, spec.kv_heads], 1)
    blocks = length // block_size + 1
    cache = queries.new_full((2, blocks * block_size, spec.kv_heads, spec.head_size), torch.nan)
    cache[:, :length] = torch.stack(kv)
    cache = KvCache(*cache.unflatten(1, (blocks, block_size)).flip(1))

    spans = cut_into_spans(cuts, images, list(reversed(range(blocks))))
    device = SimpleNamespace(upload=lambda packed: packed.to(target.device))
    staged = stage(Batch([0] * (length - cuts[0]), spans, []), block_size, device)
    actual = kernel.attend(spec, queries[cuts[0] :], cache, staged.attention_for(spec)).cpu()
    expected = masked_attention(spec, qkv, images)[cuts[0] :]
    torch.testing.assert_close(actual.float(), expected, atol=TOLERANCES[target.dtype], rtol=0)
    return actual
