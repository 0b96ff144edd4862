"""Batched sampling on the device, against the reference backend."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_steps import NoWaiting
from text_generation_server.backends.cuda.sampling import sample
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.backends.specs import SamplingParams

masses = st.sampled_from([None, 0.05, 0.5, 0.9])
temperatures, counts = st.sampled_from([None, 0.3, 1.7]), st.sampled_from([None, 1, 7, 5000])
noises = st.sampled_from([None, 0.0, 0.31, 0.77])
batches = st.lists(
    st.builds(SamplingParams, temperatures, counts, masses, masses, masses, noises), min_size=1
)
EVERY_STAGE = [
    SamplingParams(),
    SamplingParams(0.5, 3),
    SamplingParams(top_p=0.5, noise=0.1),
    SamplingParams(min_p=0.2),
    SamplingParams(typical_p=0.5),
]


def chosen(logits, params):
    tokens, logprobs = sample(logits, params)
    assert (tokens.dtype, logprobs.dtype) == (torch.int64, torch.float32)
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(2, 700), batches)
def test_each_row_of_a_mixed_batch_matches_the_reference(device, seed, size, params):
    original = 3 * torch.randn(len(params), size + 3, generator=torch.Generator().manual_seed(seed))
    wider = original.to(device, copy=True)
    results = chosen(wider[:, :size], params)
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
    tokens, _ = sample(logits.repeat(count, 1).to(device), params)
    sampled = torch.bincount(tokens.cpu(), minlength=len(logits))
    assert (sampled - count * logits.softmax(dim=0)).abs().max() < 1.01
    assert not sampled[::3].any()


@pytest.mark.parametrize(
    "own", [SamplingParams(top_k=2), SamplingParams(top_p=0.1), SamplingParams(top_k=2, top_p=0.9)]
)
def test_ties_are_kept_and_the_first_is_the_likeliest(device, own):
    logits = torch.tensor([[0.0, 2.0, 1.0, 2.0, 2.0]], device=device)
    assert chosen(logits, [own]) == [(1, pytest.approx(-math.log(3)))]


def test_top_p_counts_the_ties_that_top_k_kept(device):
    logits = torch.tensor([[4.0, 2.0, 2.0, 2.0, 1.0]], device=device).log()
    assert chosen(logits, [SamplingParams(top_k=2, top_p=0.5)]) == [
        (0, pytest.approx(math.log(0.4)))
    ]


@pytest.mark.parametrize(
    "own",
    [SamplingParams(temperature=1e-45), SamplingParams(top_p=1e-45), SamplingParams(top_k=1)],
)
@pytest.mark.parametrize("noise", [0.0, 1 - 2**-53])
def test_extreme_settings_leave_the_likeliest_token(device, own, noise):
    logits = torch.tensor([[-50.0, 90.0, 89.0]], device=device)
    assert chosen(logits, [own._replace(noise=noise)]) == [(1, 0.0)]


@pytest.mark.parametrize("own", EVERY_STAGE)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_faulty_row_is_reported_and_spoils_no_other(device, own, bad):
    logits = torch.zeros(3, 100, device=device)
    logits[0, 17], logits[1], logits[2, 5] = bad, -math.inf, 200
    *faulty, sound = chosen(logits, [own] * 3)
    assert all(0 <= token < 100 and math.isnan(logprob) for token, logprob in faulty)
    assert sound == (5, 0.0)


@pytest.mark.parametrize(
    "params", [[SamplingParams()], [SamplingParams(top_k=5, noise=0.5)], EVERY_STAGE]
)
def test_the_host_never_reads_a_value(device, params):
    with NoWaiting():
        tokens, logprobs = sample(torch.zeros(len(params), 100, device=device), params)
    assert tokens.shape == logprobs.shape == (len(params),)


@pytest.mark.parametrize(
    ("own", "sorts"),
    [
        (SamplingParams(0.7, noise=0.5), False),
        (SamplingParams(top_k=5, top_p=0.9), False),
        (SamplingParams(top_p=0.9), True),
    ],
)
def test_the_vocabulary_is_sorted_only_when_it_must_be(device, monkeypatch, own, sorts):
    sorted_shapes, sort = [], torch.Tensor.sort

    def recording_sort(tensor, **options):
        sorted_shapes.append(tensor.shape)
        return sort(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "sort", recording_sort)
    sample(torch.randn(2, 100, device=device), [SamplingParams(), own])
    assert sorted_shapes == ([(1, 100)] if sorts else [])
