"""Triton's attention and torch's against the reference backend."""

from dataclasses import replace

import pytest
import torch

from attention_steps import (
    DECODE,
    IMAGE_CUTS,
    IMAGES,
    MIXED,
    assert_matches_mask,
    assert_matches_reference,
    spec_of,
)
from text_generation_server.backends.cuda.attention import (
    TorchAttention,
    TritonAttention,
    attention_jit,
    torch_kernel,
)
from text_generation_server.backends.cuda.attention.base import AttentionMetadata
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.cuda.self_check import MismatchError, SelfCheck
from text_generation_server.backends.specs import Temperature

both = pytest.mark.parametrize("kernel", [TritonAttention, TorchAttention])


@pytest.fixture
def bfloat16_products(monkeypatch):
    """The interpreter multiplies bfloat16's bits as integers, unless they are widened first."""
    from triton import language
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened_dot(builder, a, b, *rest):
        a, b = (builder.create_fp_ext(it, language.float32) for it in (a, b))
        return dot(builder, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened_dot)


@both
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(2, 2, 16),
        spec_of(14, 2, 64),
        spec_of(1, 1, 80, window=33),
        spec_of(3, 1, 96, soft_cap=2.0),
        spec_of(4, 1, 128, window=1),
        spec_of(2, 1, 256, window=100, soft_cap=50.0),
        spec_of(20, 1, 40, window=70),
    ],
    ids=str,
)
def test_a_mixed_step(make_target, kernel, spec):
    assert_matches_reference(kernel(make_target()), spec, MIXED)


@both
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(6, 2, 64, has_sinks=True),
        spec_of(3, 1, 64, window=20, soft_cap=3.0, has_sinks=True),
        spec_of(4, 2, 32, soft_cap=4.0, temperature=Temperature(0.3, 16)),
        spec_of(20, 1, 576, latent_size=512),
        spec_of(4, 2, 32, latent_size=24, window=40),
        spec_of(4, 2, 512),
    ],
    ids=["sinks", "sinks-window", "temperature", "latent", "small-latent", "512"],
)
def test_the_variants_in_prefill_and_in_split_decode(make_target, kernel, spec):
    assert_matches_reference(kernel(make_target()), spec, [(140, 1), (30, 5), (0, 1), (0, 3)])


@both
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(2, 2, 32, allows_bidirectional=True),
        spec_of(3, 1, 32, window=1, allows_bidirectional=True),
        spec_of(4, 2, 32, window=20, temperature=Temperature(0.3, 16), allows_bidirectional=True),
        spec_of(2, 1, 32, window=20),
    ],
    ids=["full", "window-1", "window-temperature", "causal-layer"],
)
def test_an_image_sees_ahead_in_the_layers_that_allow_it(make_target, kernel, spec):
    assert_matches_mask(kernel(make_target()), spec, IMAGE_CUTS, IMAGES)


@both
def test_an_image_changes_no_bit_of_the_other_spans(make_target, kernel):
    kernel, spec = kernel(make_target()), spec_of(2, 1, 32, window=50, allows_bidirectional=True)
    plain, mixed = (assert_matches_mask(kernel, spec, [0, 70, 90], it) for it in ([], [(70, 90)]))
    assert mixed[:70].equal(plain[:70])


def test_a_latent_head_with_several_tiles_of_query_heads(make_target):
    kernel, spec = TritonAttention(make_target()), spec_of(128, 1, 576, latent_size=512)
    assert_matches_reference(kernel, spec, [(70, 1), (3, 2)])


@pytest.mark.parametrize("capability", [(8, 0), (8, 9)], ids=str)
def test_a_latent_head_in_an_8_bit_cache(make_target, device, capability):
    """Both parts of a query are brought into float16's range by one factor."""
    target = make_target(torch.bfloat16, torch.float8_e4m3fn)
    target = replace(target, capability=capability) if device.type == "cpu" else target
    spec = replace(spec_of(3, 1, 48, latent_size=16), scale=2.0**-43)
    assert_matches_reference(TritonAttention(target), spec, [(70, 1), (9, 7)], query_size=2.0**40)


def test_a_latent_head_is_cached_once(make_target):
    keys, values = KvCache.zeros(make_target(), spec_of(20, 1, 576, latent_size=512), 2, 16)
    keys += torch.arange(576, device=keys.device)
    assert values.shape == (2, 16, 1, 512) and values[1, 15, 0].tolist() == list(range(64, 576))


@both
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.float16),
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float8_e4m3fn),
        (torch.bfloat16, torch.float8_e4m3fn),
        (torch.float16, torch.float8_e5m2),
    ],
    ids=str,
)
def test_types(make_target, bfloat16_products, kernel, dtype, cache_dtype):
    spec = spec_of(4, 2, 32, soft_cap=5.0)
    assert_matches_reference(kernel(make_target(dtype, cache_dtype)), spec, [(70, 1), (30, 20)])


@pytest.mark.parametrize("window", [None, 64, 65])
@pytest.mark.parametrize("multiprocessors", [1, 4])
def test_decoding_with_a_graphs_bound_on_the_context(make_target, window, multiprocessors):
    kernel = TritonAttention(replace(make_target(), multiprocessors=multiprocessors))
    assert_matches_reference(kernel, spec_of(7, 1, 64, window), DECODE, max_context_length=2**17)


def test_a_long_context_takes_every_split(make_target):
    kernel = TritonAttention(replace(make_target(torch.float32), multiprocessors=132))
    assert_matches_reference(kernel, spec_of(2, 1, 16), [(1000, 1)])


@pytest.mark.parametrize(
    ("spec", "dtype", "cache_dtype"),
    [
        (spec_of(7, 1, 128), torch.float32, torch.float32),
        (spec_of(2, 2, 80, window=33), torch.float16, torch.float16),
        (spec_of(4, 2, 256, soft_cap=2.0), torch.float32, torch.float8_e4m3fn),
        (spec_of(3, 1, 64), torch.float16, torch.float8_e5m2),
        (spec_of(2, 1, 512, window=9, has_sinks=True), torch.float32, torch.float32),
        (spec_of(10, 1, 576, latent_size=512), torch.float32, torch.float32),
    ],
    ids=str,
)
def test_the_tiles_of_a_t4(make_target, spec, dtype, cache_dtype):
    target = replace(make_target(dtype, cache_dtype), capability=(7, 5), multiprocessors=4)
    assert_matches_reference(TritonAttention(target), spec, [(70, 1), (20, 11), (0, 1), (8, 1)])


def test_a_bound_on_the_queries_that_divides_the_tokens(make_target):
    """With 2 spans and 8 tokens, an exact bound of 4 would mean that no span has one token."""
    kernel, spec = TritonAttention(make_target()), spec_of(2, 1, 16)
    for bound in (4, 8):
        assert_matches_reference(kernel, spec, [(70, 1), (3, 7)], max_query_length=bound)


def test_every_step_leaves_the_scratch_ready_for_the_next(make_target):
    kernel, spec = TritonAttention(make_target()), spec_of(2, 1, 16)
    first = assert_matches_reference(kernel, spec, DECODE)
    assert_matches_reference(kernel, spec_of(6, 2, 32), [(500, 1), (3, 2)])
    kernel._scratch.parts.fill_(torch.nan)
    kernel._scratch.log_totals.fill_(torch.nan)
    assert assert_matches_reference(kernel, spec, DECODE).equal(first)
    assert not kernel._scratch.arrivals.any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no races")
def test_every_split_of_long_contexts_repeats_exactly(make_target, monkeypatch):
    """Two queries take turns, so a split that was read too early would be the other's."""
    kernel, calls = TritonAttention(make_target()), []
    attend = kernel.attend
    monkeypatch.setattr(kernel, "attend", lambda *args: calls.append(args) or attend(*args))
    first = assert_matches_reference(kernel, spec_of(28, 4, 128), [(4000, 1)] * 4)
    [(spec, queries, *rest)] = calls
    for _ in range(300):
        attend(spec, -queries, *rest)
        assert attend(spec, queries, *rest).equal(first)


def test_a_context_of_one_split_needs_no_scratch(make_target):
    kernel = TritonAttention(make_target())
    kernel._scratch.log_totals.fill_(torch.nan)
    assert_matches_reference(kernel, spec_of(2, 1, 16), [(0, 1), (7, 1)], max_context_length=2**17)
    assert kernel._scratch.log_totals.isnan().all()


def test_the_order_in_which_splits_arrive_changes_no_bit(make_target, monkeypatch):
    """A GPU picks its own order each time. The interpreter is made to take another."""
    from triton.runtime.interpreter import interpreter_builder as builder

    kernel, spec = TritonAttention(make_target(torch.float32)), spec_of(2, 1, 16)
    forwards, start = assert_matches_reference(kernel, spec, [(200, 1)]), builder.set_grid_idx
    monkeypatch.setattr(
        builder, "set_grid_idx", lambda x, y, z: start(x, builder.grid_dim[1] - 1 - y, z)
    )
    assert assert_matches_reference(kernel, spec, [(200, 1)]).equal(forwards)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)], ids=str)
@pytest.mark.parametrize("multiprocessors", [1, 3, 40])
@pytest.mark.parametrize("spec", [spec_of(16, 1, 256), spec_of(8, 1, 576, latent_size=512)])
def test_the_scratch_holds_every_grid(make_target, monkeypatch, capability, multiprocessors, spec):
    grids = []

    class Recorder:
        def __getitem__(self, grid):
            return lambda **arguments: grids.append(grid)

    monkeypatch.setattr(attention_jit, "decode_attention", Recorder())
    target = replace(make_target(), capability=capability, multiprocessors=multiprocessors)
    kernel, heads = TritonAttention(target), spec.query_heads
    cache, scratch = KvCache.zeros(target, spec, 1, 16), kernel._scratch
    for spans in range(1, 200):
        starts, tables = torch.arange(spans + 1), torch.zeros(spans, 1)
        batch = AttentionMetadata(starts, starts[1:], tables, 1, 2**17)
        kernel.attend(spec, torch.empty(spans, heads, spec.head_size), cache, batch)
    split = [grid for grid in grids if grid[1] > 1]
    assert 0 < len(split) < len(grids)
    for tiles, splits, spans in split:
        assert spans * tiles <= len(scratch.arrivals)
        assert spans * heads * splits <= len(scratch.log_totals)
        assert spans * heads * splits * spec.value_size <= len(scratch.parts)


@pytest.mark.parametrize("query_size", [2.0**-100, 2.0**-20, 2.0**20, 2.0**100, 0.0])
def test_an_8_bit_cache_keeps_the_range_of_bfloat16_queries(make_target, query_size):
    kernel = TritonAttention(make_target(torch.bfloat16, torch.float8_e4m3fn))
    spec = replace(spec_of(2, 1, 16), scale=0.25 / (query_size or 1))
    assert_matches_reference(kernel, spec, [(70, 1), (30, 5)], query_size=query_size)


@pytest.mark.parametrize("block_size", [48, 256])
def test_prompts_that_end_on_and_around_a_tiles_edge(make_target, block_size):
    spans = [(0, 64), (0, 63), (200, 65), (3, 128), (0, 2)]
    assert_matches_reference(TritonAttention(make_target()), spec_of(2, 1, 16), spans, block_size)


def test_torch_takes_a_long_prompt_in_chunks(make_target, monkeypatch):
    monkeypatch.setattr(torch_kernel, "_MAX_SCORES", 1000)
    assert_matches_reference(TorchAttention(make_target()), spec_of(2, 1, 16, window=40), MIXED)


class WithoutSinks(TorchAttention):
    def attend(self, spec, queries, cache, batch, sinks):
        return super().attend(spec, queries, cache, batch)


class WithoutTemperature(TorchAttention):
    def attend(self, spec, *tensors):
        return super().attend(replace(spec, temperature=None), *tensors)


class AlwaysCausal(TorchAttention):
    def attend(self, spec, *tensors):
        return super().attend(replace(spec, allows_bidirectional=False), *tensors)


class ValuesFirst(TorchAttention):
    def attend(self, spec, queries, cache, *rest):
        values = cache.keys[..., : spec.latent_size]
        return super().attend(spec, queries, cache._replace(values=values), *rest)


class ReadsStaleBlocks(TorchAttention):
    def attend(self, spec, queries, cache, batch, sinks):
        first_value = cache.values[batch.block_tables[0, 0], 0, 0]
        return super().attend(spec, queries, cache, batch, sinks) + 0 * first_value


@pytest.mark.parametrize(
    ("faulty", "spec"),
    [
        (WithoutSinks, spec_of(8, 1, 64, has_sinks=True)),
        (WithoutTemperature, spec_of(4, 1, 128, temperature=Temperature(0.1, 16384))),
        (ValuesFirst, spec_of(4, 1, 576, latent_size=512)),
        (ReadsStaleBlocks, spec_of(2, 1, 64, window=128)),
        (AlwaysCausal, spec_of(2, 1, 64, window=128, allows_bidirectional=True)),
    ],
    ids=["sinks", "temperature", "latent", "window", "bidirectional"],
)
def test_the_self_check_tells_a_sound_kernel_from_a_faulty_one(make_target, faulty, spec):
    target = make_target(torch.bfloat16)
    SelfCheck(target, brief=False).attention(spec, 16, TorchAttention(target))
    with pytest.raises(MismatchError):
        SelfCheck(target, brief=False).attention(spec, 16, faulty(target))


def attend_to_one_position(kernel, keys, values, block):
    """The only position has all the weight, so the answer is its value."""
    target, size = kernel.target, keys.shape[-1]
    fields = ([0, 1], [1], [[block]])
    tensors = (torch.tensor(field, dtype=torch.int32, device=target.device) for field in fields)
    queries = torch.zeros(1, 1, size, dtype=target.dtype, device=target.device)
    batch = AttentionMetadata(*tensors, 1, 1)
    output = kernel.attend(spec_of(1, 1, size), queries, KvCache(keys, values), batch)
    return output.flatten().cpu()


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((8, 0), torch.float16), ((8, 0), torch.bfloat16), ((7, 5), torch.float32)],
    ids=str,
)
def test_every_e4m3_byte_is_decoded_exactly_without_the_instruction(
    make_target, device, capability, dtype
):
    target = replace(make_target(dtype, torch.float8_e4m3fn), capability=capability)
    for shift in range(4):  # Each byte takes each place in a word.
        codes = torch.arange(256, dtype=torch.uint8).roll(shift).repeat(1, 16, 1, 1)
        keys, values = (it.to(device).view(target.cache_dtype) for it in (codes * 0, codes))
        actual = attend_to_one_position(TritonAttention(target), keys, values, block=0)
        expected = values[0, 0, 0].cpu().to(dtype)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_e4m3_without_the_instruction_needs_heads_of_whole_words(make_target):
    target, spec = make_target(cache_dtype=torch.float8_e4m3fn), spec_of(1, 1, 50)
    assert "50" in TritonAttention(replace(target, capability=(8, 6))).refusal(spec)
    assert TritonAttention(replace(target, capability=(8, 9))).refusal(spec) is None


def test_offsets_past_two_billion_elements(make_target, device):
    target, block = make_target(cache_dtype=torch.float8_e5m2), 2**31 // (16 * 64)
    # The host commits only the pages that are written.
    cache = torch.empty(block + 1, 16, 1, 64, dtype=target.cache_dtype, device=device)
    cache[block] = torch.full((16, 1, 64), 3.0).to(target.cache_dtype)
    assert attend_to_one_position(TritonAttention(target), cache, cache, block).eq(3).all()


@pytest.mark.parametrize(("largest", "latent_size"), [(512, 0), (576, 512)])
def test_only_triton_refuses_a_huge_head(make_target, largest, latent_size):
    fits, huge = (spec_of(1, 1, size, latent_size=latent_size) for size in (largest, largest + 8))
    assert TritonAttention(make_target()).refusal(fits) is None
    assert str(huge.head_size) in TritonAttention(make_target()).refusal(huge)
    assert TorchAttention(make_target()).refusal(huge) is None
