"""Steps as the router sends them, checked against a fixture's expected values."""

import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import RepetitionPenaltyLogitsProcessor

from checkpoint_files import FIXTURES
from passes import load
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.errors import UserError
from text_generation_server.pb.shard_pb2 import Sampling, StepRequest, WarmupRequest
from text_generation_server.runner import Runner
from text_generation_server.runner.sampling import Sampler, noise
from text_generation_server.runner.slots import Slots

# Its head has 512 rows, and its tokenizer 500 tokens.
DIRECTORY = FIXTURES / "gptq" / "qwen2-gptq"
EXPECTED = load_file(f"{DIRECTORY}.expected.safetensors")
PROMPT = EXPECTED["input_ids"].tolist()
LOGPROBS = EXPECTED["logits"][:, :500].log_softmax(dim=1)
BLOCKS_PER_SLOT = 8


class Shard:
    def __init__(self, dtype="float32", **limits):
        defaults = {"max_step_tokens": 256, "num_slots": 2, "num_token_ids": 500}
        self.model = load(DIRECTORY, CpuBackend(dtype))
        self.limits = WarmupRequest(max_cache_tokens=512, **defaults | limits)
        self.runner, self.slots = Runner(self.model, self.limits), Slots()

    def step(self, *rows, admit=(), release=()):
        """Rows are (slot, start, length). A slot gets all its blocks at position 0."""
        request = StepRequest(released_slots=release)
        for admission in admit:
            request.admissions.add(**{"token_ids": PROMPT, "prompt_length": 24} | admission)
        for slot, start, length in rows:
            first = slot * BLOCKS_PER_SLOT
            blocks = range(first, first + BLOCKS_PER_SLOT) if start == 0 else []
            request.slots.append(slot)
            request.starts.append(start)
            request.lengths.append(length)
            request.new_block_counts.append(len(blocks))
            request.new_blocks.extend(blocks)
        return self.runner.step(self.slots, request)

    def generate(self, count, token_ids=PROMPT, **admission):
        admit = [{"slot": 0, "token_ids": token_ids, **admission}]
        responses = [self.step((0, 0, len(token_ids)), admit=admit)]
        responses += [self.step((0, len(token_ids) + i, 1)) for i in range(count - 1)]
        self.step(release=[0])
        return [(response.token_ids[0], response.logprobs[0]) for response in responses]


def test_the_shard_feeds_itself_the_greedy_tokens():
    assert [token for token, _ in Shard().generate(16)] == EXPECTED["greedy_ids"].tolist()


def test_a_chunked_prompt_is_scored_and_samples_only_at_its_end():
    shard = Shard()
    first = shard.step((0, 0, 10), admit=[{"slot": 0, "prompt_logprobs": True, "top_n_tokens": 3}])
    last = shard.step((0, 10, 14))
    assert not first.slots and last.slots == [0]
    scored = [*first.prompt_logprobs[0].logprobs, *last.prompt_logprobs[0].logprobs]
    assert scored == pytest.approx(LOGPROBS[range(23), PROMPT[1:]].tolist(), abs=0.004)
    values, ids = LOGPROBS[-1].topk(3)
    assert last.top_tokens[0].token_ids == ids.tolist()
    assert last.top_tokens[0].logprobs == pytest.approx(values.tolist(), abs=0.004)


def test_a_long_prompt_is_scored_in_passes_that_change_nothing():
    admit = [{"slot": 0, "token_ids": PROMPT * 8, "prompt_length": 192, "prompt_logprobs": True}]
    whole, chunked = Shard().step((0, 0, 192), admit=admit), Shard()
    parts = [chunked.step((0, i, 48), admit=admit * (i == 0)) for i in range(0, 192, 48)]
    scored = [value for part in parts for value in part.prompt_logprobs[0].logprobs]
    assert len(scored) == 191 and scored == whole.prompt_logprobs[0].logprobs
    assert parts[-1].logprobs == whole.logprobs


def test_a_readmitted_request_goes_on_as_it_would_have():
    shard = Shard("float16")
    sampling = Sampling(seed=2**64 - 1, temperature=2, repetition_penalty=1.3, frequency_penalty=1)
    undisturbed = shard.generate(20, sampling=sampling)
    resumed_ids = PROMPT + [token for token, _ in undisturbed[:9]]
    assert shard.generate(11, resumed_ids, sampling=sampling) == undisturbed[9:]
    sampling.seed = 0
    assert shard.generate(20, sampling=sampling) != undisturbed


def test_ids_that_the_tokenizer_lacks_are_never_offered():
    best = int(EXPECTED["greedy_ids"][0])
    shard = Shard(unused_token_ids=[best])
    response = shard.step((0, 0, 24), admit=[{"slot": 0, "top_n_tokens": 512}])
    assert set(response.top_tokens[0].token_ids) == set(range(500)) - {best}
    assert sum(map(math.exp, response.top_tokens[0].logprobs)) == pytest.approx(1, abs=1e-5)


def test_a_token_outside_the_model_fails_its_request_alone():
    shard = Shard()
    admit = [{"slot": 0, "token_ids": [512] * 24}, {"slot": 1}]
    response = shard.step((0, 0, 24), (1, 0, 24), admit=admit)
    assert [(f.slot, f.message[:9]) for f in response.failures] == [(0, "Token 512")]
    assert shard.step((0, 24, 1), (1, 24, 1)).token_ids == [EXPECTED["greedy_ids"][1]]


def test_nan_logits_fail_their_request_alone(monkeypatch):
    shard = Shard()
    sample = shard.model.backend.sample

    def spoil_first_row(logits, draws):
        logits[0, 7] = math.nan
        return sample(logits, draws)

    monkeypatch.setattr(shard.model.backend, "sample", spoil_first_row)
    response = shard.step((0, 0, 24), (1, 0, 24), admit=[{"slot": 0}, {"slot": 1}])
    assert [failure.slot for failure in response.failures] == [0]
    assert (response.slots, response.token_ids) == ([1], [EXPECTED["greedy_ids"][0]])
    with pytest.raises(UserError, match="NaN"):
        Runner(shard.model, shard.limits)


def test_the_cache_is_no_larger_than_memory_allows(monkeypatch):
    shard = Shard()
    block_bytes = 2 * 2 * 32 * 2 * 32 * 4  # Layers, K and V, tokens, heads, head size, float32.
    assert shard.runner.num_blocks == 16
    monkeypatch.setattr(shard.model.backend, "free_bytes", lambda: 10 * block_bytes)
    assert Runner(shard.model, shard.limits).num_blocks == 8
    monkeypatch.setattr(shard.model.backend, "free_bytes", lambda: 100)
    with pytest.raises(UserError, match=f"{block_bytes} bytes, but 100 are free"):
        Runner(shard.model, shard.limits)


def test_penalties():
    logits, prompt, output = torch.linspace(-3, 3, 8), [0, 7, 7], [1, 6, 6]
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([prompt + output]), logits[None])
    expected[0, [1, 6]] -= torch.tensor([0.5 + 0.25, 2 * 0.5 + 0.25])
    settings = Sampling(repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=0.25)
    Sampler(settings, prompt, output).penalize(logits.numpy(), [])
    torch.testing.assert_close(logits, expected[0])


def test_noise_is_uniform_across_neighbouring_seeds_and_positions():
    values = torch.tensor([noise(seed, position) for seed in range(100) for position in range(100)])
    assert len(values.unique()) > 9980
    assert (values.histc(10, 0, 1) - 1000).abs().max() < 120  # Four standard deviations.
