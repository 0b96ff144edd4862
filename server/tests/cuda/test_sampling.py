"""Batched sampling on the device, against the reference backend."""

import math
from functools import partial
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from cuda_steps import NoWaiting
from logged import logged_warnings
from text_generation_server.backends import BackendOptions
from text_generation_server.backends.cuda.devices import find_device
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kernel_set import KernelSet
from text_generation_server.backends.cuda.sampling import sampler
from text_generation_server.backends.cuda.sampling.kernels import (
    TorchTruncation,
    TritonTruncation,
)
from text_generation_server.backends.cuda.sampling.truncation import Rule
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.specs import SamplingParams
from triton_compilation import compile_launches

masses = st.sampled_from([None, 0.05, 0.5, 0.9])
temperatures, counts = st.sampled_from([None, 0.3, 1.7]), st.sampled_from([None, 1, 7, 99, 5000])
noises = st.sampled_from([None, 0.0, 0.31, 0.77])
batches = st.lists(
    st.builds(SamplingParams, temperatures, counts, masses, masses, masses, noises), min_size=1
)
EVERY_STAGE = [
    SamplingParams(),
    SamplingParams(0.5, 3),
    SamplingParams(top_k=60, top_p=0.9),
    SamplingParams(top_p=0.5, noise=0.1),
    SamplingParams(min_p=0.2),
    SamplingParams(typical_p=0.5),
]


@pytest.fixture(scope="module", autouse=True)
def _few_ranked():
    """A k above 50 goes to the truncation kernel, which small vocabularies then reach too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "_LARGEST_RANKED", 50)
        yield


@pytest.fixture(scope="module", params=[TritonTruncation, TorchTruncation])
def sample(request, make_target):
    return partial(sampler.sample, truncate=request.param(make_target()).truncate)


def chosen(sample, logits, params):
    tokens, logprobs = sample(logits, params)
    assert (tokens.dtype, logprobs.dtype) == (torch.int64, torch.float32)
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(2, 700), batches)
def test_each_row_of_a_mixed_batch_matches_the_reference(sample, device, seed, size, params):
    original = 3 * torch.randn(len(params), size + 3, generator=torch.Generator().manual_seed(seed))
    wider = original.to(device, copy=True)
    results = chosen(sample, wider[:, :size], params)
    assert wider[:, size:].cpu().equal(original[:, size:])

    for row, (own, (token, logprob)) in enumerate(zip(params, results, strict=True)):
        reference = original[None, row, :size].clone()
        assert token == ReferenceBackend().sample(reference.numpy(), [own])[0][0]
        expected, filtered = reference[0].log_softmax(dim=0), wider[row, :size].cpu()
        torch.testing.assert_close(filtered.log_softmax(dim=0), expected, atol=2e-5, rtol=0)
        assert logprob == pytest.approx(float(expected[token]), abs=2e-5)


def test_evenly_spread_noise_gives_each_token_its_share(device):
    count, logits = 2000, torch.randn(600, generator=torch.Generator().manual_seed(0)) * 2
    logits[::3] = -math.inf
    params = [SamplingParams(noise=index / count) for index in range(count)]
    tokens, _ = sampler.sample(logits.repeat(count, 1).to(device), params)
    sampled = torch.bincount(tokens.cpu(), minlength=len(logits))
    assert (sampled - count * logits.softmax(dim=0)).abs().max() < 1.01
    assert not sampled[::3].any()


@pytest.mark.parametrize(
    "own", [SamplingParams(top_k=2), SamplingParams(top_p=0.1), SamplingParams(top_k=2, top_p=0.9)]
)
def test_ties_are_kept_and_the_first_is_the_likeliest(sample, device, own):
    logits = torch.tensor([[0.0, 2.0, 1.0, 2.0, 2.0]], device=device)
    assert chosen(sample, logits, [own]) == [(1, pytest.approx(-math.log(3)))]


def test_top_p_counts_the_ties_that_top_k_kept(sample, device):
    logits = torch.tensor([[4.0, 2.0, 2.0, 2.0, 1.0]], device=device).log()
    assert chosen(sample, logits, [SamplingParams(top_k=2, top_p=0.5)]) == [
        (0, pytest.approx(math.log(0.4)))
    ]


@pytest.mark.parametrize(
    "own",
    [SamplingParams(temperature=1e-45), SamplingParams(top_p=1e-45), SamplingParams(top_k=1)],
)
@pytest.mark.parametrize("noise", [0.0, 1 - 2**-53])
def test_extreme_settings_leave_the_likeliest_token(sample, device, own, noise):
    logits = torch.tensor([[-50.0, 90.0, 89.0]], device=device)
    assert chosen(sample, logits, [own._replace(noise=noise)]) == [(1, 0.0)]


@pytest.mark.parametrize("own", EVERY_STAGE)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_faulty_row_is_reported_and_spoils_no_other(sample, device, own, bad):
    logits = torch.zeros(3, 100, device=device)
    logits[0, 17], logits[1], logits[2, 5] = bad, -math.inf, 200
    *faulty, sound = chosen(sample, logits, [own] * 3)
    assert all(0 <= token < 100 and math.isnan(logprob) for token, logprob in faulty)
    assert sound == (5, 0.0)


@pytest.mark.parametrize(
    "params", [[SamplingParams()], [SamplingParams(top_k=5, noise=0.5)], EVERY_STAGE]
)
def test_the_host_never_reads_a_value(sample, device, params):
    with NoWaiting():
        tokens, logprobs = sample(torch.zeros(len(params), 100, device=device), params)
    assert tokens.shape == logprobs.shape == (len(params),)


@pytest.mark.parametrize("spread", [0.01, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "tied"])
@pytest.mark.parametrize(
    "own",
    [SamplingParams(top_k=20_000), SamplingParams(top_p=0.9), SamplingParams(typical_p=0.7)],
    ids=["top_k", "top_p", "typical_p"],
)
def test_a_row_of_several_tiles_keeps_the_references_tokens(
    make_target, device, own, dtype, spread
):
    """The reference runs in float64, as in float32 it rounds the surprisals of a flat row."""
    original = spread * torch.randn(1, 25_003, generator=torch.Generator().manual_seed(0))
    original[:, 5::11] = -math.inf
    original = (original - original.max()).to(dtype).double()
    logits = original.to(device, torch.float32)
    sampler.sample(logits, [own], TritonTruncation(make_target()).truncate)
    ReferenceBackend().sample(original.numpy(), [own])
    assert logits.cpu().double().equal(original)


def test_a_threshold_falls_between_neighbouring_floats(sample, device):
    neighbours = (torch.tensor(-1.0).view(torch.int32) + torch.arange(99).int()).view(torch.float32)
    logits = torch.cat([neighbours.flip(0), torch.zeros(1)])[None].to(device)
    sample(logits, [SamplingParams(top_k=61)])
    assert logits[0].isfinite().tolist() == [False] * 39 + [True] * 61


def test_with_the_triton_kernel_nothing_is_sorted(make_target, device):
    calls = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append((function.__name__, *args[1:2]))
            return function(*args, **kwargs or {})

    logits = torch.randn(len(EVERY_STAGE), 100, device=device)
    with Recording():
        sampler.sample(logits, EVERY_STAGE, TritonTruncation(make_target()).truncate)
    assert [call for call in calls if call[0] in ("sort", "argsort", "topk")] == [("topk", 3)]


def test_the_triton_kernel_passes_its_self_check(make_target):
    with logged_warnings() as lines:
        truncate = KernelSet(make_target(), find_device(1.0), BackendOptions()).truncation()
    assert isinstance(truncate.__self__, TritonTruncation)
    assert not lines


@pytest.mark.parametrize("faulty_rule", get_args(Rule))
def test_a_faulty_kernel_is_passed_over(make_target, monkeypatch, faulty_rule):
    sound = TritonTruncation.truncate

    def faulty(kernel, logits, rule, settings):
        if rule != faulty_rule:
            sound(kernel, logits, rule, settings)

    monkeypatch.setattr(TritonTruncation, "truncate", faulty)
    with logged_warnings() as lines:
        truncate = KernelSet(make_target(), find_device(1.0), BackendOptions()).truncation()
    assert isinstance(truncate.__self__, TorchTruncation)
    assert "Not using triton" in lines[0] and "disagrees" in lines[0]


def check_and_serve(capability):
    target = Target(torch.device("cpu"), torch.bfloat16, torch.bfloat16, capability, 108)
    kernel = TritonTruncation(target)
    for phase, shapes in (("check", [(1, 16387)]), ("serving", [(3, 152064), (16, 1), (2, 50257)])):
        yield phase
        for rows, size in shapes:
            for rule in get_args(Rule):
                settings = torch.empty(2, 2 * rows, dtype=torch.float64)[:, rows:]
                kernel.truncate(torch.empty(rows, size + rows)[:, rows:], rule, settings)


def test_the_self_check_compiles_all_that_serving_needs():
    launches = compile_launches(check_and_serve, capabilities=[(8, 9), (9, 0)])
    checked, served = (
        {it.binary for it in launches if it.phase == phase} for phase in ("check", "serving")
    )
    assert served == checked
    assert len(checked) == 2 * len(get_args(Rule))
