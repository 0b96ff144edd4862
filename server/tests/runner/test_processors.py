"""Logit processors and masks in both runners, against transformers' on a fixture's logits."""

import math
from collections import Counter

import pytest
import torch
import transformers

from runners import Shard, both_runners
from steps import EVERY_PROCESSOR, EXPECTED, GREEDY, PROMPT
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.runner.sampling import noise
from text_generation_server.runner.watermark import Watermark

PROMPT_LENGTH = 10  # The rest of `PROMPT` counts as output.
ALLOWED = [token for token in range(512) if token % 3 and token != GREEDY[0]]
PROCESSORS = [field.name for field, _ in EVERY_PROCESSOR.ListFields() if field.name != "seed"]


def only(*names):
    return pb.Sampling(**{name: getattr(EVERY_PROCESSOR, name) for name in names})


def expected_logprobs(settings, allowed=None):
    """The distribution after `PROMPT`, with the processors in the order that the API promises."""

    def watermark(mark):
        return transformers.WatermarkLogitsProcessor(512, "cpu", mark.gamma, mark.delta)

    def per_output_token(amount):  # OpenAI's rule, which transformers lacks.
        counts = torch.bincount(torch.tensor(PROMPT[PROMPT_LENGTH:]), minlength=512)
        return lambda _, logits: logits - amount(counts)

    stages = {
        "logit_bias": lambda biases: transformers.SequenceBiasLogitsProcessor(
            {(token,): bias for token, bias in biases.items()}
        ),
        "watermark": watermark,
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "frequency_penalty": lambda penalty: per_output_token(lambda n: n * penalty),
        "presence_penalty": lambda penalty: per_output_token(lambda n: (n > 0) * penalty),
        "mask": lambda ids: transformers.PrefixConstrainedLogitsProcessor(lambda *_: ids, 1),
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    given = {field.name: value for field, value in settings.ListFields()}
    given["mask"] = [token for token in allowed or range(512) if token < 500]
    logits = EXPECTED["logits"][-1:].clone()
    for name, stage in stages.items():
        if name in given:
            logits = stage(given[name])(torch.tensor([PROMPT]), logits)
    return logits[0].log_softmax(dim=0)


@both_runners
@pytest.mark.parametrize("allowed", [None, ALLOWED], ids=["free", "masked"])
@pytest.mark.parametrize("names", [*zip(PROCESSORS), PROCESSORS], ids="+".join)
def test_the_distribution_is_that_of_transformers(kind, names, allowed):
    settings = only(*names)
    asking = {"sampling": settings, "prompt_length": PROMPT_LENGTH, "top_n_tokens": 512}
    admit, masks = [{"slot": 0}, {"slot": 1, **asking}], allowed and {1: allowed}
    response = Shard(kind).step((0, 0, 24), (1, 0, 24), admit=admit, allowed=masks)
    expected, [top] = expected_logprobs(settings, allowed), response.top_tokens
    actual = torch.full((512,), -math.inf)
    actual[list(top.token_ids)] = torch.tensor(top.logprobs)
    torch.testing.assert_close(actual, expected, atol=0.004, rtol=0)
    assert response.token_ids == [GREEDY[0], expected.argmax()]
    assert response.logprobs[1] == top.logprobs[0]


@both_runners
def test_sampled_frequencies_match_the_distribution(kind):
    shard, drawn, draws, settings = Shard(kind, num_slots=16), Counter(), 800, only(*PROCESSORS)
    slots, allowed = range(16), dict.fromkeys(range(16), ALLOWED)
    blocks = {slot: [slot] for slot in slots}
    asking = {"prompt_length": PROMPT_LENGTH}
    for slot in slots:  # Fills its block, so that a draw computes only the last position.
        shard.step((slot, 0, 23), admit=[{"slot": slot}], blocks=blocks)
    for first in range(0, draws, 16):
        admit = [{"slot": slot, "sampling": only(*PROCESSORS), **asking} for slot in slots]
        for admission in admit:
            admission["sampling"].seed = first + admission["slot"]
        rows = [(slot, 23, 1) for slot in slots]
        response = shard.step(*rows, release=slots, admit=admit, blocks=blocks, allowed=allowed)
        drawn.update(response.token_ids)

    expected = draws * expected_logprobs(settings, ALLOWED).exp()
    possible = expected.nonzero().flatten().tolist()
    assert drawn.total() == draws and set(drawn) <= set(possible) and len(possible) > 5
    chi_squared = sum((drawn[token] - expected[token]) ** 2 / expected[token] for token in possible)
    freedom = len(possible) - 1
    assert chi_squared < freedom + 4 * math.sqrt(2 * freedom)  # Four standard deviations.


@both_runners
def test_the_watermark_follows_each_sampled_token(kind):
    settings = pb.Sampling(watermark=pb.Watermark(gamma=0.1, delta=100), seed=1)
    tokens, _ = Shard(kind).generate(12, sampling=settings)
    ids = PROMPT + [token for token, *_ in tokens]
    processor = transformers.WatermarkLogitsProcessor(512, "cpu", 0.1)
    for position in range(len(PROMPT), len(ids)):
        assert processor(torch.tensor([ids[:position]]), torch.zeros(1, 512))[0, ids[position]] > 0


@pytest.mark.parametrize(("gamma", "previous"), [(0.7, 0), (0.25, 49_999)])
def test_the_watermark_of_a_real_vocabulary(gamma, previous):
    processor = transformers.WatermarkLogitsProcessor(50_000, "cpu", gamma, 1.5)
    expected = processor(torch.tensor([[previous]]), torch.zeros(1, 50_000))[0]
    watermark = Watermark(pb.Watermark(gamma=gamma, delta=1.5))
    assert watermark.bias(previous, 50_000, torch.device("cpu")).equal(expected)


@both_runners
@pytest.mark.parametrize("allowed", [None, {0: range(512)}], ids=["free", "masked"])
def test_ids_that_the_tokenizer_lacks_are_never_offered(kind, allowed):
    shard = Shard(kind, unused_token_ids=[GREEDY[0]])
    shard.watch_passes(lambda logits: logits[:, 500:].fill_(1e4))
    asking = {"top_n_tokens": 512, "sampling": pb.Sampling(logit_bias={GREEDY[0]: 100})}
    response = shard.step((0, 0, 24), admit=[{"slot": 0, **asking}], allowed=allowed)
    [top] = response.top_tokens
    assert set(top.token_ids) == set(range(500)) - {GREEDY[0]}
    assert response.token_ids == top.token_ids[:1]
    assert sum(map(math.exp, top.logprobs)) == pytest.approx(1, abs=1e-5)


@both_runners
@pytest.mark.parametrize("ids", [[], [9, 500, 511]], ids=["empty", "only unusable ids"])
def test_a_mask_that_allows_nothing_fails_its_request_alone(kind, ids):
    shard = Shard(kind, unused_token_ids=[9])
    admit = [{"slot": 0, "sampling": EVERY_PROCESSOR}, {"slot": 1}]
    response = shard.step((0, 0, 24), (1, 0, 24), admit=admit, allowed={0: ids, 1: [499]})
    assert [(f.slot, "grammar allows none" in f.message) for f in response.failures] == [(0, True)]
    assert (response.slots, response.token_ids, response.logprobs) == ([1], [499], [0])


@both_runners
@pytest.mark.parametrize("penalty", [1e-45, 3e38])
@pytest.mark.filterwarnings("error")
def test_an_extreme_penalty_is_no_fault_of_the_model(kind, penalty):
    settings = pb.Sampling(repetition_penalty=penalty)
    tokens, _ = Shard(kind).generate(2, sampling=settings, top_n_tokens=512)
    assert [token in PROMPT for token, *_ in tokens] == [penalty < 1] * 2


def test_noise_is_uniform_across_neighbouring_seeds_and_positions():
    values = torch.tensor([noise(seed, position) for seed in range(100) for position in range(100)])
    assert len(values.unique()) > 9980
    assert (values.histc(10, 0, 1) - 1000).abs().max() < 120  # Four standard deviations.
