"""Every backend's sampling against transformers' logit processors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from text_generation_server import _kernels
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.backends.cuda.sampling import sampler
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.specs import SamplingParams

WARPERS = (
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    MinPLogitsWarper,
    TypicalLogitsWarper,
)
masses = st.sampled_from([None, 0.05, 0.5, 0.9])
temperatures, counts = st.sampled_from([None, 0.3, 1.7]), st.sampled_from([None, 1, 7, 5000])
filters = st.builds(SamplingParams, temperatures, counts, masses, masses, masses, st.none())


class CudaSampler:
    """The CUDA backend's sampling, which is plain torch, run on the host."""

    def sample(self, logits, params):
        token_ids, logprobs = sampler.sample(torch.from_numpy(logits), params)
        return list(zip(token_ids.tolist(), logprobs.tolist(), strict=True))


@pytest.fixture(scope="module", params=["reference", "cuda", *_kernels.instruction_sets()])
def backend(request):
    others = {"reference": ReferenceBackend, "cuda": CudaSampler}
    name = request.param
    return others[name]() if name in others else CpuBackend(instruction_set=name)


def warped(logits, params):
    for warper, setting in zip(WARPERS, params, strict=False):
        logits = logits if setting is None else warper(setting)(None, logits)
    return logits.log_softmax(dim=1)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(2, 700), filters)
def test_filters_match_transformers(backend, seed, size, params):
    logits = 3 * torch.randn(1, size, generator=torch.Generator().manual_seed(seed))
    expected = warped(logits, params)

    [(token, logprob)] = backend.sample(logits.numpy(), [params])
    torch.testing.assert_close(logits.log_softmax(dim=1), expected, atol=2e-5, rtol=0)
    assert token == expected.argmax()
    assert logprob == pytest.approx(float(expected.max()), abs=1e-5)


@pytest.mark.parametrize("spread", [0.1, 3, 40])
@pytest.mark.parametrize(
    "params", [SamplingParams(top_k=900), SamplingParams(top_p=0.8), SamplingParams(typical_p=0.8)]
)
def test_a_filter_finds_its_cut_near_the_peak_or_far_below(backend, spread, params):
    logits = spread * torch.randn(1, 5003, generator=torch.Generator().manual_seed(0))
    expected = warped(logits, params)
    backend.sample(logits.numpy(), [params])
    assert logits.isfinite().equal(expected.isfinite())


def test_evenly_spread_noise_gives_each_token_its_share(backend):
    count, logits = 2000, torch.randn(600, generator=torch.Generator().manual_seed(0)) * 2
    logits[::3] = -math.inf
    params = [SamplingParams(noise=index / count) for index in range(count)]
    tokens, logprobs = zip(*backend.sample(logits.repeat(count, 1).numpy(), params), strict=True)
    sampled = torch.bincount(torch.tensor(tokens), minlength=len(logits))
    assert (sampled - count * logits.softmax(dim=0)).abs().max() < 1.01
    assert not sampled[::3].any()
    torch.testing.assert_close(torch.tensor(logprobs), logits.log_softmax(dim=0)[list(tokens)])


def test_ties_are_kept_and_the_first_is_the_likeliest(backend):
    logits = torch.tensor([[0.0, 2.0, 1.0, 2.0, 2.0]])
    assert backend.sample(logits.numpy(), [SamplingParams(top_k=2)]) == [
        (1, pytest.approx(-math.log(3)))
    ]


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(temperature=1e-45),
        SamplingParams(top_p=1e-45),
        SamplingParams(top_k=1),
        SamplingParams(min_p=1),
    ],
)
@pytest.mark.parametrize("noise", [0.0, 1 - 2**-53])
def test_extreme_settings_leave_the_likeliest_token(backend, params, noise):
    logits = torch.tensor([[-50.0, 90.0, 89.0]])
    assert backend.sample(logits.numpy(), [params._replace(noise=noise)]) == [(1, 0.0)]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 17, 99])
def test_a_faulty_row_is_reported_and_spoils_no_other(backend, bad, place):
    logits = torch.zeros(3, 100)
    logits[0, place], logits[1], logits[2, 5] = bad, -math.inf, 1
    faulty, empty, sound = backend.sample(logits.numpy(), [SamplingParams(top_p=0.01)] * 3)
    assert math.isnan(faulty[1]) and math.isnan(empty[1]) and sound == (5, 0.0)
