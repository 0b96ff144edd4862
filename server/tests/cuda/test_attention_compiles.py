"""Attention's launch settings compile and fit on real GPUs, and no step compiles again."""

import torch

from attention_steps import spec_of
from text_generation_server.backends.cuda.attention.paged import TILINGS, TritonAttention
from text_generation_server.backends.cuda.kernel import DeviceBatch, Target
from triton_compilation import compile_launches

# Each row of the table at its largest head, which needs the most shared memory, and each type.
CASES = [
    (torch.float16, torch.float8_e5m2, spec_of(2, 2, 16)),
    (torch.bfloat16, torch.float8_e4m3fn, spec_of(8, 2, 64)),
    (torch.float16, torch.float16, spec_of(28, 4, 128)),
    (torch.bfloat16, torch.bfloat16, spec_of(16, 8, 256, window=4096, soft_cap=50.0)),
    (torch.float32, torch.float32, spec_of(2, 2, 256)),
]


def step(kernel, spec, lengths, entries=1, misalignment=0):
    def integers(*shape):
        whole = torch.empty(misalignment + torch.Size(shape).numel(), dtype=torch.int32)
        return whole[misalignment:].view(shape)

    target, tokens, spans = kernel.target, sum(lengths), len(lengths)
    fields = [(tokens,), (tokens,), (spans + 1,), (spans,), (spans, entries)]
    batch = DeviceBatch(*(integers(*shape) for shape in fields), max(lengths), 16 * entries)
    queries = torch.empty(tokens, spec.query_heads, spec.head_size, dtype=target.dtype)
    cache = torch.empty(1, 16, spec.kv_heads, spec.head_size, dtype=target.cache_dtype)
    kernel.attend(spec, queries, cache, cache, batch)


def warm_up_and_serve(capability):
    for dtype, cache_dtype, spec in CASES:
        kernel = TritonAttention(Target(torch.device("cpu"), dtype, cache_dtype, capability, 108))
        yield "warm-up"
        for length in kernel.warm_up_query_lengths():
            step(kernel, spec, [length])
        yield "serving"
        for index, lengths in enumerate([[1], [1] * 16, [1] * 300, [1, 77, 1], [16] * 16]):
            step(kernel, spec, lengths, entries=4**index, misalignment=index)


def test_the_cases_cover_the_table():
    assert {(dtype.itemsize, spec.head_size) for dtype, _, spec in CASES} >= set(TILINGS)


def test_warming_up_compiles_all_that_serving_needs():
    launches = compile_launches(warm_up_and_serve)
    warmed, served = (
        {it.binary for it in launches if it.phase == p} for p in ("warm-up", "serving")
    )
    assert served == warmed
    assert {it.name for it in launches} == {"attend_prompts", "attend_lone_tokens", "merge_splits"}
