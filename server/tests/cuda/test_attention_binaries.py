"""Triton's attention, compiled for real GPUs: it fits, spills nothing, and has short loops."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from attention_steps import spec_of
from sass import count
from text_generation_server.backends.cuda.attention.base import AttentionMetadata
from text_generation_server.backends.cuda.attention.tilings import decode_tiling, prefill_tiling
from text_generation_server.backends.cuda.attention.triton_kernel import TritonAttention
from text_generation_server.backends.cuda.elementwise import TritonElementwise
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.specs import AttentionSpec, Qkv, Temperature
from triton_compilation import compile_launches, machine_code

T4, A100, A10, L4, H100 = (7, 5), (8, 0), (8, 6), (8, 9), (9, 0)
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
QWEN2_7B, GEMMA2_9B = spec_of(28, 4, 128), spec_of(16, 8, 256, window=4096, soft_cap=50.0)
GEMMA4_GLOBAL = spec_of(16, 2, 512)
GLM4_LITE, DEEPSEEK_V3 = (spec_of(heads, 1, 576, latent_size=512) for heads in (20, 128))
GPT_OSS = spec_of(64, 8, 64, window=128, has_sinks=True)
MINISTRAL3 = spec_of(32, 8, 128, temperature=Temperature(0.1, 16384))
KERNELS = ("prefill_attention", "decode_attention")


class Case(NamedTuple):
    capability: tuple[int, int]
    dtype: torch.dtype
    cache_dtype: torch.dtype
    spec: AttentionSpec = QWEN2_7B

    def __str__(self):
        heads = f"{self.spec.query_heads}x{self.spec.head_size}"
        return f"{self.capability} {self.dtype} {self.cache_dtype} {heads}"

    @property
    def target(self):
        return Target(torch.device("cpu"), self.dtype, self.cache_dtype, self.capability, 108)


CASES = [
    Case(T4, FP32, FP32),
    Case(T4, FP32, FP32, GEMMA2_9B),
    Case(T4, FP16, E4M3, spec_of(14, 2, 64)),
    Case(A100, FP16, E5M2),
    Case(A10, BF16, BF16),
    Case(A10, BF16, E4M3),
    *(
        Case(capability, dtype, cache_dtype)
        for capability in (L4, H100)
        for dtype in (BF16, FP16)
        for cache_dtype in (dtype, E4M3, E5M2)
    ),
    Case(L4, BF16, E4M3, spec_of(14, 2, 64)),
    Case(L4, BF16, BF16, GEMMA2_9B),
    Case(L4, BF16, E4M3, GEMMA2_9B),
    Case(L4, FP32, FP32, spec_of(2, 2, 256)),
    Case(H100, BF16, E4M3, GEMMA2_9B),
    *(Case(T4, FP32, FP32, spec) for spec in (GEMMA4_GLOBAL, GLM4_LITE)),
    Case(A10, BF16, E4M3, GEMMA4_GLOBAL),
    Case(L4, BF16, BF16, GEMMA4_GLOBAL),
    Case(L4, BF16, BF16, replace(GPT_OSS, temperature=MINISTRAL3.temperature)),
    Case(L4, BF16, E4M3, GLM4_LITE),
    Case(H100, BF16, BF16, DEEPSEEK_V3),
]
MORE_CASES = [
    Case(*types, spec)
    for spec in (GEMMA4_GLOBAL, GLM4_LITE, replace(DEEPSEEK_V3, query_heads=16))
    for types in [
        *((T4, FP16, cache) for cache in (FP16, E4M3)),
        *((gpu, BF16, cache) for gpu in (A100, A10, L4, H100) for cache in (BF16, E4M3)),
        (H100, FP32, FP32),
    ]
] + [
    Case(*types, spec)
    for spec in (GPT_OSS, MINISTRAL3)
    for types in [(T4, FP32, FP32), (L4, BF16, BF16), (L4, BF16, E4M3), (H100, BF16, BF16)]
]


def attend(kernel, spec, lengths, entries=1, misalignment=0):
    def integers(*shape):
        whole = torch.empty(misalignment + torch.Size(shape).numel(), dtype=torch.int32)
        return whole[misalignment:].view(shape)

    target, tokens, spans = kernel.target, sum(lengths), len(lengths)
    fields = [(spans + 1,), (spans,), (spans, entries)]
    batch = AttentionMetadata(*(integers(*shape) for shape in fields), max(lengths), 16 * entries)
    if spec.allows_bidirectional:
        batch = batch._replace(is_bidirectional=integers(spans), bidirectional_spans=1)
    queries = torch.empty(tokens, spec.query_heads, spec.head_size, dtype=target.dtype)
    sinks = torch.empty(spec.query_heads) if spec.has_sinks else None
    kernel.attend(spec, queries, KvCache.zeros(target, spec, 1, 16), batch, sinks)


def warm_up_and_serve(capability):
    for number, case in enumerate(CASES):
        if case.capability != capability:
            continue
        kernel = TritonAttention(case.target)
        yield number, "warm-up"
        for length in kernel.warm_up_query_lengths:
            attend(kernel, case.spec, [length])
        yield number, "serving"
        for index, lengths in enumerate([[1], [1] * 16, [1] * 300, [1, 77, 1], [16] * 16]):
            attend(kernel, case.spec, lengths, entries=4**index, misalignment=index)
        yield number, "decode step"
        attend(kernel, case.spec, [1] * 4, entries=2048)


@pytest.fixture(scope="module")
def launches():
    """`compile_launches` also checks that each fits its GPU's shared memory."""
    # Triton 3.6 converts e5m2 for every GPU as for the process's first, so the oldest leads.
    capabilities = sorted({case.capability for case in CASES})
    everything = compile_launches(warm_up_and_serve, capabilities=capabilities)
    return lambda case, phase: [it for it in everything if it.phase == (CASES.index(case), phase)]


@pytest.fixture(scope="module")
def binaries(launches):
    """Each case's machine code, by the kernel's name."""
    by_name = {case: {it.name: it for it in launches(case, "warm-up")} for case in CASES}
    return {(case, name): machine_code(by_name[case][name]) for case in CASES for name in KERNELS}


def loop_over_keys(binary):
    """Only it reduces rows across threads."""
    return max(binary.loops, key=lambda loop: count(loop, "SHFL"))


def test_the_cases_cover_every_tiling():
    def tilings(cases):
        return {
            tiling
            for case in cases
            for tiling in (
                prefill_tiling(case.target, case.spec),
                # The group changes only the number of rows, and fewer rows need less.
                decode_tiling(case.target, replace(case.spec, query_heads=32, kv_heads=1)),
            )
        }

    heads = [spec_of(1, 1, size) for size in range(8, 513, 8)] + [DEEPSEEK_V3]
    assert tilings(CASES) == tilings(case._replace(spec=it) for case in CASES for it in heads)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_warming_up_compiles_all_that_serving_needs(launches, case):
    warmed, served = (
        {(it.name, it.binary) for it in launches(case, phase)} for phase in ("warm-up", "serving")
    )
    assert served == warmed
    assert sorted(name for name, _ in warmed) == sorted(KERNELS)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_decode_step_is_one_launch(launches, case):
    assert [it.name for it in launches(case, "decode step")] == ["decode_attention"]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_nothing_spills(binaries, case, name):
    assert binaries[case, name].spilled_bytes == 0


def warm_up_more_cases(capability):
    for number, case in enumerate(MORE_CASES):
        if case.capability == capability:
            yield number
            attend(TritonAttention(case.target), case.spec, [2])


@pytest.mark.exhaustive
def test_the_variants_fit_every_gpu_and_spill_nothing():
    launches = compile_launches(warm_up_more_cases, capabilities=(T4, A100, A10, L4, H100))
    assert len(launches) == len(KERNELS) * len(MORE_CASES)
    spills = {(str(MORE_CASES[it.phase]), it.name): machine_code(it) for it in launches}
    assert not {case: code.spilled_bytes for case, code in spills.items() if code.spilled_bytes}


def attend_to_images(capability):
    types = (FP32, FP32) if capability == T4 else (BF16, BF16)
    kernel = TritonAttention(Case(capability, *types).target)
    attend(kernel, spec_of(8, 4, 256, window=1024, allows_bidirectional=True), [2])


def test_bidirectional_spans_spill_nothing():
    launches = compile_launches(attend_to_images, capabilities=(T4, L4, H100))
    prefills = [launch for launch in launches if launch.name == "prefill_attention"]
    assert [machine_code(launch).spilled_bytes for launch in prefills] == [0, 0, 0]


def write_wide_heads(capability):
    target = Case(capability, BF16, E4M3).target
    kernel, slots = TritonElementwise(target), torch.empty(1, dtype=torch.int32)
    for spec, heads, rotary_dim in ((DEEPSEEK_V3, 129, 64), (GEMMA4_GLOBAL, 20, 512)):
        qkv = Qkv(torch.empty(1, heads * spec.head_size), torch.empty(1, rotary_dim))
        kernel.rotate_and_cache(spec, qkv, KvCache.zeros(target, spec, 1, 16), slots)
    kernel.rotate_queries(GEMMA4_GLOBAL, torch.empty(1, 16 * 512), torch.empty(1, 512))


def test_the_cache_write_of_wide_heads_spills_nothing():
    launches = compile_launches(write_wide_heads, capabilities=[L4])
    assert [machine_code(launch).spilled_bytes for launch in launches] == [0, 0, 0]


@pytest.mark.parametrize(
    ("case", "most"),
    [
        (Case(A10, BF16, E4M3), 1.45),  # It has no instruction to convert e4m3.
        *((Case(gpu, BF16, cache), 1.1) for gpu in (L4, H100) for cache in (E4M3, E5M2)),
    ],
    ids=str,
)
def test_an_8_bit_cache_adds_little_to_the_prefill_loop(binaries, case, most):
    narrow, wide = (
        loop_over_keys(binaries[it, "prefill_attention"])
        for it in (case, case._replace(cache_dtype=case.dtype))
    )
    assert count(narrow, "HMMA", "HGMMA") == count(wide, "HMMA", "HGMMA") > 0
    assert len(narrow) <= most * len(wide)


@pytest.mark.parametrize("capability", [L4, H100], ids=str)
def test_the_merge_takes_eight_splits_a_turn_without_a_barrier(binaries, capability):
    loops = binaries[Case(capability, BF16, BF16), "decode_attention"].loops
    merge = max(loops, key=lambda loop: count(loop, "LDG.E.128"))
    # A split is 8 rows of 128 floats, which is two wide loads for each of 128 threads.
    assert count(merge, "LDG.E.128") == 16
    assert count(merge, "BAR") == 0


@pytest.mark.parametrize("spec", [QWEN2_7B, GEMMA2_9B], ids=["128", "256"])
def test_a_t4_decodes_in_registers(binaries, spec):
    loop = loop_over_keys(binaries[Case(T4, FP32, FP32, spec), "decode_attention"])
    assert count(loop, "LDG.E.128") > 0
    assert count(loop, "LDS", "STS", "BAR") == 0
