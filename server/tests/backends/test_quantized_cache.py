"""Attention over an int8 or int4 KV cache, on every instruction set that runs here."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch

from eager_cpu import EagerCpuBackend
from paged_attention import paged_attention
from text_generation_server import _kernels
from text_generation_server.backends.cache import QUANTIZED_BITS, CacheSpec
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.reference_cache import round_trip
from text_generation_server.backends.specs import AttentionSpec, Batch, Span, Temperature

every_kernel = pytest.mark.parametrize(
    ("isa", "dtype"), [(isa, it) for isa in _kernels.instruction_sets() for it in QUANTIZED_BITS]
)

SPECS = {
    "plain": AttentionSpec(2, 2, 64, 0.125),
    "grouped": AttentionSpec(6, 2, 128, 0.09, has_sinks=True),
    "padded-window": AttentionSpec(2, 1, 80, 0.11, window=45, soft_cap=2.0),
    "narrow": AttentionSpec(7, 1, 16, 0.25, temperature=Temperature(0.1, 20)),
}
LENGTH, BLOCKS = 300, 10


@cache
def cpu(isa, dtype, threads=2):
    return EagerCpuBackend("float32", threads, isa, kv_cache_dtype=dtype)


def random_qkv(spec, count=LENGTH):
    width = (spec.query_heads + 2 * spec.kv_heads) * spec.head_size
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count))


def attend(backend, spec, qkv, cuts=(), stale=None):
    """The sequence's outputs, with a step between each two `cuts`, in blocks that held `stale`."""
    sinks = torch.linspace(-1, 4, spec.query_heads) if spec.has_sinks else None
    run, table = paged_attention(backend, spec, BLOCKS, sinks), list(reversed(range(BLOCKS)))
    angles = torch.arange(32 * BLOCKS)[:, None] * torch.linspace(0, 1, spec.head_size // 4)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

    def step(qkv, start, stop):
        batch = Batch([0] * (stop - start), [Span(start, stop, table)], [])
        return run(qkv[start:stop], cos_sin[start:stop], batch)

    if stale is not None:
        step(torch.full((32 * BLOCKS, qkv.shape[1]), stale), 0, 32 * BLOCKS)
    return torch.cat([step(qkv, *span) for span in pairwise([0, *cuts, len(qkv)])])


def errors(actual, expected):
    """Of each row, relative to its length."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize("bits", [4, 5, 8])
@pytest.mark.parametrize("size", [16, 64, 80, 96, 128, 256])
def test_an_outlier_channel_costs_no_more_than_rounding_a_gaussian(bits, size):
    heads = torch.randn(500, size, generator=torch.Generator().manual_seed(size))
    heads[:, 3] += 40
    # A Gaussian's levels span about six deviations, and rounding errs by a step over sqrt(12).
    # Without the rotation the outlier would set the step, and the error be 2 to 5 times as large.
    assert errors(round_trip(heads, bits), heads).mean() < 6 / 2**bits / 12**0.5


@every_kernel
@pytest.mark.parametrize("size", [16, 64, 80, 160, 256])
@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e12])
def test_a_token_that_sees_only_itself_gets_its_rounded_value(isa, dtype, size, magnitude):
    spec = AttentionSpec(1, 1, size, 1.0, window=1)
    qkv = random_qkv(spec, 40)
    qkv[:, 2 * size :] *= magnitude
    expected = round_trip(qkv[:, 2 * size :], QUANTIZED_BITS[dtype][1])
    # The reference sums in another order, so an element halfway between two levels may take either.
    assert (errors(attend(cpu(isa, dtype), spec, qkv), expected) < 1e-5).sum() >= 38


@every_kernel
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_it_matches_the_reference(isa, dtype, spec):
    qkv = random_qkv(spec)
    expected = attend(ReferenceBackend(kv_cache_dtype=dtype), spec, qkv)
    # The reference does not round the queries and the weights to 8 bits. Each adds about 0.6%.
    found = errors(attend(cpu(isa, dtype), spec, qkv), expected)
    assert found.mean() < 0.012
    assert found.max() < 0.03


@every_kernel
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_steps_threads_and_earlier_requests_change_no_bit(isa, dtype, spec):
    qkv, cuts = random_qkv(spec), [1, 2, 33, 64, 250, 259, 260, 262, 265, 270, 299]
    whole = attend(cpu(isa, dtype, threads=1), spec, qkv)
    assert attend(cpu(isa, dtype, threads=3), spec, qkv, cuts, stale=torch.nan).equal(whole)


@every_kernel
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_what_is_not_finite_reaches_the_tokens_that_see_it(isa, dtype, bad, part):
    spec = AttentionSpec(1, 1, 64, 0.125, window=5)
    qkv = random_qkv(spec, 40)
    qkv[30, 64 * part + 7] = bad
    spoiled = ~attend(cpu(isa, dtype), spec, qkv).isfinite().all(dim=1)
    assert spoiled.nonzero().flatten().tolist() == list(range(30, 35 if part else 31))


@every_kernel
def test_zeros_stay_zeros(isa, dtype):
    assert not attend(cpu(isa, dtype), SPECS["plain"], torch.zeros(3, 384)).any()


@pytest.mark.parametrize("dtype", QUANTIZED_BITS)
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_inspect_and_the_kernels_agree_on_the_size(dtype, spec):
    backend, spec = cpu("portable", dtype), CacheSpec(spec)
    assert backend.cache_block_bytes(spec) == 32 * spec.quantized_bytes_per_token(dtype)


@pytest.mark.parametrize("size", [64, 96, 128, 256])
def test_int4_holds_3_4_times_the_tokens_of_float16(size):
    spec = CacheSpec(replace(SPECS["plain"], head_size=size))
    assert 32 * 2 * spec.values_per_token >= 3.4 * cpu("portable", "int4").cache_block_bytes(spec)
