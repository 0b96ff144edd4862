"""Each native kernel against the reference backend, on every instruction set that runs here."""

from functools import cache
from itertools import pairwise
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from bidirectional_spans import cut_into_spans, masked_attention
from eager_cpu import EagerCpuBackend
from packed_matrices import packed_matrices
from paged_attention import paged_attention
from text_generation_server import _kernels
from text_generation_server.backends.base import Backend
from text_generation_server.backends.cache import QUANTIZED_BITS
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.reference_cache import round_trip
from text_generation_server.backends.specs import (
    ActFn,
    Activation,
    AttentionSpec,
    Batch,
    LinearWeights,
    Span,
    Temperature,
)
from text_generation_server.weights import WIDTHS, DenseWeight, Group, PackedWeight
from text_generation_server.weights.bits import pack

pytestmark = pytest.mark.parametrize("isa", _kernels.instruction_sets())
examples = settings(max_examples=60, deadline=None, derandomize=True)

REFERENCE = ReferenceBackend()
seeds = st.integers(0, 2**31).map(torch.manual_seed)
token_counts = st.sampled_from([1, 2, 3, 5, 6, 7, 13, 130])
widths = st.integers(1, 100)


@cache
def cpu(isa, dtype="float32"):
    return EagerCpuBackend(dtype, threads=2, instruction_set=isa)


def assert_close(actual, expected):
    allowed = 1e-5 * max(float(expected.abs().max()), 1e-3)
    torch.testing.assert_close(actual, expected, atol=allowed, rtol=0)


@st.composite
def projections(draw):
    draw(seeds)
    rows = 32 * draw(st.integers(1, 12))
    matrices = draw(st.lists(packed_matrices(rows), min_size=1, max_size=3))
    bias = torch.randn(sum(m.out_features for m in matrices)) if draw(st.booleans()) else None
    return torch.randn(draw(token_counts), rows), matrices, bias


def rounded_to_8_bits(x, order):
    """What the integer kernel is specified to multiply: a scale for each 32 stored rows."""
    order = torch.arange(x.shape[1]) if order is None else order
    blocks = x[:, order].unflatten(1, (-1, 32))
    scales = blocks.abs().amax(dim=2, keepdim=True) / 127
    return ((blocks * (1 / scales)).round() * scales).flatten(1)[:, order.argsort()]


@examples
@given(projections())
def test_packed_gemm_in_float32(isa, case):
    x, matrices, bias = case
    assert_close(
        cpu(isa).linear(LinearWeights(matrices, bias))(x),
        REFERENCE.linear(LinearWeights(matrices, bias))(x),
    )


@examples
@given(projections())
def test_packed_gemm_in_integers(isa, case):
    x, matrices, bias = case
    parts = [
        REFERENCE.linear(LinearWeights([m]))(rounded_to_8_bits(x, m.permutation)) for m in matrices
    ]
    expected = torch.cat(parts, dim=1) + (0 if bias is None else bias)
    assert_close(cpu(isa, "float16").linear(LinearWeights(matrices, bias))(x), expected)


@examples
@given(seeds, packed_matrices(96))
def test_repacking_keeps_every_weight_to_the_bit(isa, _, matrix):
    assert cpu(isa).linear(LinearWeights([matrix]))(torch.eye(96)).equal(matrix.dequantize())


@pytest.mark.parametrize("bits", WIDTHS)
def test_extreme_integers_do_not_saturate(isa, bits):
    top = 2**bits - 1
    values = torch.tensor([top, 0]).expand(64, 2)
    zeros = torch.tensor([[0, top]], dtype=torch.uint8)
    matrix = PackedWeight(pack(values, bits), (Group(64, bits),), torch.ones(1, 2), zeros, None, 64)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 64)
    full = 64 * 127 * top
    assert cpu(isa, "float16").linear(LinearWeights([matrix]))(x).tolist() == [
        [full, -full],
        [-full, full],
    ]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@given(seeds, packed_matrices(64))
@settings(max_examples=5, deadline=None, derandomize=True)
def test_rounding_hides_no_fault_and_spreads_none(isa, bad, _, matrix):
    x = torch.randn(3, 64)
    x[1, 37], x[2] = bad, 0
    clean, faulty, zero = cpu(isa, "float16").linear(LinearWeights([matrix]))(x)
    assert clean.isfinite().all() and not faulty.isfinite().any() and not zero.any()


@examples
@given(seeds, token_counts, widths, widths, st.sampled_from(["float16", "bfloat16", "float32"]))
def test_dense_gemm_and_embedding(isa, _, tokens, inputs, outputs, dtype):
    matrix = DenseWeight(torch.randn(outputs, inputs).to(getattr(torch, dtype)))
    x = torch.randn(tokens, inputs)
    assert_close(
        cpu(isa).linear(LinearWeights([matrix]))(x), REFERENCE.linear(LinearWeights([matrix]))(x)
    )
    ids = torch.randint(outputs, (tokens,)).tolist()
    batch = Batch(ids, [Span(0, tokens, list(range(5)))], [])
    assert cpu(isa).embedding(matrix, 1.5)(batch).equal(REFERENCE.embedding(matrix, 1.5)(batch))


@examples
@given(seeds, token_counts, st.integers(8, 100), st.booleans(), st.booleans())
def test_norm(isa, _, tokens, width, is_layer_norm, biased):
    arguments = (torch.randn(width), torch.randn(width) if biased else None, 1e-5, is_layer_norm)
    x = 30 * torch.randn(tokens, width) + 5
    assert_close(cpu(isa).norm(*arguments)(x), REFERENCE.norm(*arguments)(x))


@examples
@given(seeds, token_counts, st.integers(1, 3), st.integers(1, 3), widths)
def test_qk_norm(isa, _, tokens, kv_heads, group, size):
    arguments = (AttentionSpec(group * kv_heads, kv_heads, size, 1.0), *torch.randn(2, size), 0.1)
    qkv = torch.randn(tokens, (group + 2) * kv_heads * size)
    assert_close(cpu(isa).qk_norm(*arguments)(qkv), REFERENCE.qk_norm(*arguments)(qkv))


def test_rotary_tables_keep_their_own_magnitudes(isa):
    tables, batch = [(torch.rand(5), 1.3), (torch.rand(8),)], Batch([0] * 3, [Span(7, 10, [0])], [])
    for rotary, table in [(cpu(isa).cos_sin(*table), table) for table in tables]:
        assert_close(rotary(batch), REFERENCE.cos_sin(*table)(batch))


@examples
@given(seeds, widths, st.sampled_from(get_args(ActFn)), st.booleans())
def test_activation(isa, _, width, act_fn, gated):
    for factors, limit in [(None, None), (torch.rand(width), None), (None, 1.5)]:
        activation = Activation(act_fn, gated, factors, limit)
        for spread in (1, 200):
            x = spread * torch.randn(9, width * (1 + gated))
            assert_close(*(it.activation(activation)(x) for it in (cpu(isa), REFERENCE)))


@examples
@given(seeds, widths, st.sampled_from(get_args(ActFn)))
def test_gate_columns_and_concat(isa, _, width, act_fn):
    x, gates = 3 * torch.randn(2, 5, width)
    for own in (gates, gates[:, :1]):
        assert_close(cpu(isa).gate(act_fn, own, x), REFERENCE.gate(act_fn, own, x))
    assert cpu(isa).columns(x, width // 3, width).equal(x[:, width // 3 :])
    assert cpu(isa).concat([x, gates[:, :1], gates]).equal(torch.cat([x, gates[:, :1], gates], 1))


@examples
@given(seeds, token_counts, st.integers(1, 3), widths, widths, st.sampled_from([0, 8]))
def test_a_norm_and_a_matrix_for_each_head(isa, _, tokens, heads, size, outputs, passed):
    gains, x = torch.randn(heads, passed + size), torch.randn(tokens, heads * (passed + size))
    assert_close(*(it.head_norm(gains, 0.1)(x) for it in (cpu(isa), REFERENCE)))
    weights = torch.randn(heads, size, outputs)
    assert_close(*(it.head_linear(weights, passed)(x) for it in (cpu(isa), REFERENCE)))


@examples
@given(st.data(), seeds, token_counts, st.sampled_from([32, 64, 96]), st.booleans())
def test_a_fused_mlp_equals_its_parts(isa, data, _, tokens, intermediate, gated):
    columns = (
        data.draw(st.sampled_from([[intermediate, intermediate], [2 * intermediate]]))
        if gated
        else [intermediate]
    )
    matrices = [data.draw(packed_matrices(64, count)) for count in columns]
    last = data.draw(packed_matrices(intermediate)).without_permutation()
    up, down = LinearWeights(matrices, torch.randn(sum(columns))), LinearWeights([last])
    arguments = (up, Activation("silu", gated, torch.rand(intermediate)), down)
    backend, x = cpu(isa, "float16"), torch.randn(tokens, 64)
    assert backend.mlp(*arguments)(x).equal(Backend.mlp(backend, *arguments)(x))


@examples
@given(seeds, widths)
def test_add_soft_cap_and_select(isa, _, width):
    x, y = 20 * torch.randn(2, 7, width)
    batch = Batch([0] * 7, [Span(0, 7, [0])], [6, 2])
    assert cpu(isa).add(x, y).equal(REFERENCE.add(x, y))
    assert cpu(isa).select_outputs(x, batch).equal(REFERENCE.select_outputs(x, batch))
    assert_close(cpu(isa).soft_cap(x, 30.0), REFERENCE.soft_cap(x, 30.0))


@st.composite
def attention_cases(draw):
    draw(seeds)
    kv_heads, size = draw(st.integers(1, 3)), draw(st.sampled_from([16, 40, 64, 80, 128]))
    spec = AttentionSpec(
        kv_heads * draw(st.sampled_from([1, 2, 3, 7])),
        kv_heads,
        size,
        size**-0.5,
        draw(st.sampled_from([None, 1, 8, 33, 300])),
        draw(st.sampled_from([None, 2.0])),
        latent_size=draw(st.sampled_from([0, 0, size - 8])),
        temperature=draw(st.sampled_from([None, Temperature(0.3, 20)])),
    )
    # Each sequence's lengths in three steps, so that prefill and decode spans share a batch.
    lengths = st.sampled_from([1, 1, 2, 31, 33, 270])
    sequences = draw(st.lists(st.tuples(lengths, lengths, lengths), min_size=1, max_size=4))
    return spec, size // draw(st.sampled_from([2, 8])), sequences


@settings(examples, max_examples=30)
@given(attention_cases(), st.sampled_from(["float32", "float16", "bfloat16"]), st.booleans())
def test_rotary_and_paged_attention(isa, case, dtype, has_sinks):
    spec, pairs, sequences = case
    backends = (cpu(isa, dtype), ReferenceBackend(dtype))
    tables = torch.randperm(26 * len(sequences)).view(len(sequences), -1).tolist()
    sinks = 3 * torch.randn(spec.query_heads) if has_sinks else None
    ours, theirs = (paged_attention(it, spec, 26 * len(sequences), sinks) for it in backends)
    frequencies = torch.rand(pairs)
    for step in range(3):
        pieces = zip(sequences, tables, strict=True)
        spans = [Span(sum(n[:step]), sum(n[: step + 1]), table) for n, table in pieces]
        batch = Batch([0] * sum(n[step] for n in sequences), spans, [])
        our_cos_sin, cos_sin = (backend.cos_sin(frequencies)(batch) for backend in backends)
        assert_close(our_cos_sin, cos_sin)
        heads = spec.query_heads + (1 if spec.latent_size else 2) * spec.kv_heads
        qkv = torch.randn(len(cos_sin), heads * spec.head_size)
        assert_close(ours(qkv, cos_sin, batch), theirs(qkv, cos_sin, batch))


@pytest.mark.parametrize("heads", [(3, 3, 32), (4, 2, 24)], ids=str)
def test_without_the_causal_mask_a_token_sees_its_whole_span(isa, heads):
    spec, lengths = AttentionSpec(*heads, 0.2, allows_bidirectional=True), [1, 7, 300, 33]
    tables = torch.arange(40).view(4, 10).tolist()
    spans = [Span(0, n, tables[at], is_bidirectional=True) for at, n in enumerate(lengths)]
    qkv = torch.randn(sum(lengths), (heads[0] + 2 * heads[1]) * heads[2])
    unrotated = torch.tensor([1.0, 0.0]).expand(len(qkv), 2).contiguous()
    actual = paged_attention(cpu(isa), spec, 40)(qkv, unrotated, Batch([0] * len(qkv), spans, []))
    for own, result in zip(qkv.split(lengths), actual.split(lengths), strict=True):
        parts = own.unflatten(1, (-1, heads[2])).transpose(0, 1).split([*heads[:2], heads[1]])
        expected = scaled_dot_product_attention(*parts, scale=spec.scale, enable_gqa=True)
        assert_close(result, expected.transpose(0, 1).flatten(1))


# Two images touch, one has a single token, and the last two cross the edges of segments.
IMAGES = [(5, 45), (45, 70), (80, 81), (200, 300), (505, 516)]
IMAGE_CUTS = [0, 5, 45, 70, 80, 81, 200, 300, 505, 516, 520]
IMAGE_TABLE = list(reversed(range(17)))


def attend_in_steps(backend, spec, qkv, steps):
    """Each step is a list of cuts. The blocks start out as NaN."""
    attend = paged_attention(backend, spec, len(IMAGE_TABLE))

    def run(rows, spans):
        unrotated = torch.tensor([1.0, 0.0]).repeat(len(rows), 1)
        return attend(rows.flatten(1), unrotated, Batch([0] * len(rows), spans, []))

    run(torch.full((544, *qkv.shape[1:]), torch.nan), [Span(0, 544, IMAGE_TABLE)])
    return [run(qkv[it[0] : it[-1]], cut_into_spans(it, IMAGES, IMAGE_TABLE)) for it in steps]


@pytest.mark.parametrize("is_allowed", [True, False])
@pytest.mark.parametrize("window", [None, 1, 8, 300])
def test_an_image_sees_ahead_in_the_layers_that_allow_it(isa, window, is_allowed):
    spec = AttentionSpec(4, 2, 24, 0.2, window, allows_bidirectional=is_allowed)
    qkv = torch.randn(520, 8, 24, generator=torch.Generator().manual_seed(0))
    expected = masked_attention(spec, qkv, IMAGES).flatten(1)
    for backend in (cpu(isa), REFERENCE):
        # The second step starts inside an image, as after a prefix hit.
        whole, rest = attend_in_steps(backend, spec, qkv, [IMAGE_CUTS, [224, 300, 310]])
        assert_close(whole, expected)
        assert_close(rest, expected[224:310])


@pytest.mark.parametrize("kv_cache_dtype", [None, "int8", "int4"])
@pytest.mark.parametrize("window", [None, 3, 300])
def test_split_kv_and_other_spans_change_no_bit_of_an_image(isa, window, kv_cache_dtype):
    """Alone in a step, the last image has so few query tiles that its context is split."""
    spec = AttentionSpec(2, 1, 32, 0.2, window, allows_bidirectional=True)
    qkv = torch.randn(520, 4, 32, generator=torch.Generator().manual_seed(0))
    one, three = (EagerCpuBackend("float32", n, isa, kv_cache_dtype=kv_cache_dtype) for n in (1, 3))
    [whole] = attend_in_steps(one, spec, qkv, [IMAGE_CUTS])
    assert torch.cat(attend_in_steps(three, spec, qkv, pairwise(IMAGE_CUTS))).equal(whole)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "int4"])
def test_an_image_sees_ahead_in_a_quantized_cache(isa, kv_cache_dtype):
    spec = AttentionSpec(2, 1, 64, 0.125, 45, allows_bidirectional=True)
    qkv = torch.randn(520, 4, 64, generator=torch.Generator().manual_seed(0))
    backend = EagerCpuBackend("float32", 2, isa, kv_cache_dtype=kv_cache_dtype)
    [actual] = attend_in_steps(backend, spec, qkv, [IMAGE_CUTS])
    for head, bits in zip((2, 3), QUANTIZED_BITS[kv_cache_dtype], strict=True):
        qkv[:, head] = round_trip(qkv[:, head], bits)
    expected = masked_attention(spec, qkv, IMAGES).flatten(1)
    # The kernel also rounds the queries and the weights to 8 bits. Each adds about 0.6%.
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03


def test_a_sliding_window_needs_only_the_blocks_within_it(isa):
    spec, (qkv, cos_sin) = AttentionSpec(2, 1, 16, 0.25, window=33), torch.randn(2, 400, 64)
    whole, windowed = (paged_attention(cpu(isa), spec, count) for count in (13, 4))
    table, cos_sin = list(range(13)), cos_sin[:, :16]
    expected = whole(qkv, cos_sin, Batch([0] * 400, [Span(0, 400, table)], []))
    windowed(torch.full((32, 64), torch.nan), cos_sin[:32], Batch([0] * 32, [Span(0, 32, [3])], []))
    for start, stop in pairwise([*range(0, 390, 26), *range(390, 401)]):
        live = [entry % 3 if 32 * entry + 64 > start else 3 for entry in table]
        batch = Batch([0] * (stop - start), [Span(start, stop, table, window_table=live)], [])
        assert windowed(qkv[start:stop], cos_sin[start:stop], batch).equal(expected[start:stop])


def test_queries_are_rotated_alone_for_a_layer_that_shares_a_cache(isa):
    spec, x, cos_sin = AttentionSpec(3, 1, 24, 1.0), torch.randn(5, 72), torch.randn(5, 16)
    expected = REFERENCE.rope_queries(spec, x, cos_sin).flatten(1)
    assert_close(cpu(isa).rope_queries(spec, x, cos_sin), expected)


@pytest.mark.parametrize(("query_heads", "latent_size"), [(2, 0), (3, 8)])
def test_attention_ignores_what_an_earlier_request_left_in_a_block(isa, query_heads, latent_size):
    spec = AttentionSpec(query_heads, 1, 16, 0.25, latent_size=latent_size)
    used, fresh = (paged_attention(cpu(isa, "float16"), spec, 1) for _ in range(2))
    cos_sin, qkv = torch.ones(32, 16), torch.randn(3, 64)
    used(torch.full((32, 64), torch.inf), cos_sin, Batch([0] * 32, [Span(0, 32, [0])], []))
    batch = Batch([0] * 3, [Span(0, 3, [0])], [])
    assert used(qkv, cos_sin[:3], batch).equal(fresh(qkv, cos_sin[:3], batch))
