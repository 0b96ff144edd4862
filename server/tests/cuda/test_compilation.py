"""Triton's kernels compile and fit on real GPUs, and compile only while they warm up."""

from typing import get_args

import pytest
import torch

from attention_steps import spec_of
from moe_and_lora import dense
from packed_matrices import random_matrix
from text_generation_server.backends.cuda.attention.base import AttentionMetadata
from text_generation_server.backends.cuda.attention.triton_kernel import TILINGS, TritonAttention
from text_generation_server.backends.cuda.elementwise import TritonElementwise
from text_generation_server.backends.cuda.elementwise.base import Norm
from text_generation_server.backends.cuda.gemm.triton_kernel import TritonGemm
from text_generation_server.backends.cuda.grouped_gemm.base import (
    ExpertMatrix,
    GroupedWeights,
    SortedPairs,
)
from text_generation_server.backends.cuda.grouped_gemm.triton_kernel import TritonGroupedGemm
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.specs import ActFn, Activation, Qkv
from triton_compilation import SHARED_MEMORY, compile_launches

# It is sm_89 with more shared memory and no 8-bit floats, so it skips the slow cases without them.
AMPERE = (8, 0)
ATTENTION = {"prefill_attention", "decode_attention", "merge_splits"}
GEMM = {"gemm", "dequantize", "write_operand"}
GROUPED_GEMM = {"grouped_gemm_packed", "grouped_gemm_dense", "write_operands"}
ELEMENTWISE = {"add_and_norm", "qk_norm", "activate", "rotate_and_cache"}

# Each row of the table at its largest head, which needs the most shared memory, and each type.
ATTENTION_CASES = [
    (torch.float16, torch.float8_e5m2, spec_of(2, 2, 16)),
    (torch.bfloat16, torch.float8_e4m3fn, spec_of(8, 2, 64)),
    (torch.float16, torch.float16, spec_of(28, 4, 128)),
    (torch.bfloat16, torch.bfloat16, spec_of(16, 8, 256, window=4096, soft_cap=50.0)),
    (torch.float32, torch.float32, spec_of(2, 2, 256)),
]


def attend(kernel, spec, lengths, entries=1, misalignment=0):
    def integers(*shape):
        whole = torch.empty(misalignment + torch.Size(shape).numel(), dtype=torch.int32)
        return whole[misalignment:].view(shape)

    target, tokens, spans = kernel.target, sum(lengths), len(lengths)
    fields = [(spans + 1,), (spans,), (spans, entries)]
    batch = AttentionMetadata(*(integers(*shape) for shape in fields), max(lengths), 16 * entries)
    queries = torch.empty(tokens, spec.query_heads, spec.head_size, dtype=target.dtype)
    cache = torch.empty(1, 16, spec.kv_heads, spec.head_size, dtype=target.cache_dtype)
    kernel.attend(spec, queries, KvCache(cache, cache), batch)


def attention(capability):
    for dtype, cache_dtype, spec in ATTENTION_CASES:
        if capability == AMPERE and cache_dtype.itemsize > 1:
            continue
        kernel = TritonAttention(Target(torch.device("cpu"), dtype, cache_dtype, capability, 108))
        yield "warm-up"
        for length in kernel.warm_up_query_lengths:
            attend(kernel, spec, [length])
        yield "serving"
        for index, lengths in enumerate([[1], [1] * 16, [1] * 300, [1, 77, 1], [16] * 16]):
            attend(kernel, spec, lengths, entries=4**index, misalignment=index)


def gemms(capability):
    # Between them: each plane and kind of scales. 8 bits take the most shared memory.
    cases = {
        torch.float16: random_matrix([(32, 8), (32, 8), (128, 3)], 72, scales=72, permuted=True),
        torch.bfloat16: random_matrix([(64, 6)] * 8, 72, zeros=True),
        torch.float32: random_matrix([(32, 8)] * 4, 72, scales=torch.float32, zeros=True),
    }
    for dtype, matrix in cases.items():
        kernel = TritonGemm(Target(torch.device("cpu"), dtype, dtype, capability, 108))
        gemm = kernel.bind(matrix, torch.zeros(72))
        warm_up, serving = kernel.warm_up_token_counts, (1, 2, 16, 31, 32, 48, 256, 512)
        if dtype == torch.bfloat16:  # Its table is that of float16.
            warm_up, serving = warm_up[:1], serving[:3]
        yield "warm-up"
        for tokens in warm_up:
            gemm(torch.zeros(tokens, matrix.in_features, dtype=dtype), torch.zeros(tokens, 72))
        yield "serving"
        for tokens in serving:
            for margin in (0, 1, 8):
                x = torch.zeros(tokens, margin + matrix.in_features, dtype=dtype)
                gemm(x[:, margin:], torch.zeros(tokens, margin + 72)[:, margin:])


def grouped_gemms(capability):
    # As EXL2 leaves them, with different widths. 8 bits take the most shared memory.
    forms = ([(32, 8)] * 4, [(128, 3)])
    packed = [
        [ExpertMatrix(random_matrix(form, 72, scales=72, permuted=True), 0)] for form in forms
    ]
    adapters = [[], [ExpertMatrix(dense(8, 72), 0, 8)]]
    cases = [(torch.bfloat16, packed, False), (torch.bfloat16, adapters, True)]
    for dtype, experts, accumulates in cases:
        kernel = TritonGroupedGemm(Target(torch.device("cpu"), dtype, dtype, capability, 108))
        weights = GroupedWeights(experts, 128, torch.float32 if accumulates else dtype, accumulates)
        gemm = kernel.bind(weights)
        warm_up = [(count, 1, 72) for count in kernel.warm_up_pair_counts(2)]
        for phase, shapes in (("warm-up", warm_up), ("serving", [(1, 2, 80), (16, 16, 73)])):
            yield phase
            for tokens, top_k, width in shapes:
                pairs = SortedPairs.of(torch.zeros(tokens * top_k, dtype=torch.int64), 2)
                output = torch.zeros(tokens * top_k, width, dtype=weights.output_dtype)
                gemm(torch.zeros(tokens, 128, dtype=dtype), pairs, output)


def elementwise(capability):
    kernels = TritonElementwise(Target(torch.device("cpu"), *[torch.bfloat16] * 2, capability, 108))
    for tokens, phase in ((1, "warm-up"), (16, "serving"), (77, "serving")):
        yield phase
        for width, full in ((768, False), (3584, True), (8192, False)):
            x, weight = torch.empty(tokens, width), torch.empty(width)
            addend, bias = (x.half(), weight) if full else (None, None)
            kernels.norm(x, addend, Norm(weight, bias, 1e-5, full))
        kernels.qk_norm(spec_of(32, 4, 128), torch.empty(tokens, 5120), torch.empty(2, 128), 1e-6)
        x = torch.empty(tokens, 2 * 18944, dtype=torch.bfloat16)
        for act_fn, gated in zip(get_args(ActFn), (True, False, True, False), strict=True):
            kernels.activation(x, Activation(act_fn, gated, torch.empty(18944) if gated else None))
        slots = torch.empty(2 * tokens, dtype=torch.int32)[tokens:]
        for cache_dtype, size, rotary in zip(
            [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16],
            (128, 80, 256, 64),
            (128, 20, 256, 0),
            strict=True,
        ):
            qkv = torch.empty(tokens, 36 * size, dtype=torch.bfloat16)
            cos_sin = torch.empty(tokens, rotary) if rotary else None
            cache = KvCache(*[torch.empty(1, 16, 4, size).to(cache_dtype)] * 2)
            kernels.rotate_and_cache(spec_of(28, 4, size), Qkv(qkv, cos_sin), cache, slots)


def warm_up_and_serve(capability):
    yield from attention(capability)
    yield from elementwise(capability)
    if capability != AMPERE:
        yield from gemms(capability)
        yield from grouped_gemms(capability)


@pytest.fixture(scope="module")
def launches():
    return compile_launches(warm_up_and_serve)


def test_the_attention_cases_cover_the_table():
    assert {(dtype.itemsize, spec.head_size) for dtype, _, spec in ATTENTION_CASES} >= set(TILINGS)


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids=str)
def test_warming_up_compiles_all_that_serving_needs(launches, capability):
    own = [launch for launch in launches if launch.capability == capability]
    warmed, served = (
        {(launch.name, launch.binary) for launch in own if launch.phase == phase}
        for phase in ("warm-up", "serving")
    )
    assert served == warmed
    assert {name for name, _ in warmed} - GEMM - GROUPED_GEMM == ATTENTION | ELEMENTWISE


@pytest.mark.parametrize("capability", sorted(SHARED_MEMORY.keys() - {AMPERE}), ids=str)
def test_every_tile_of_the_gemm_compiles(launches, capability):
    own = {(it.name, it.binary) for it in launches if it.capability == capability}
    assert {name for name, _ in own} >= GEMM | GROUPED_GEMM
    tiles = len(tiles_for(torch.float16)) + len(tiles_for(torch.float32)) + 1
    assert sum(name == "gemm" for name, _ in own) == tiles
