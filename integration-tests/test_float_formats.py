"""FP8, W8A8, FP4 and NF4 over HTTP, against transformers on their own libraries' weights."""

import numpy as np
import pytest

from expected import Expected
from float_fixtures import MODELS
from harness import FIXTURES, SMOLLM2, Launch, chat_prompt, token_ids

MAX_FLOAT32_ERROR = 0.004
# `test_float_checkpoints.py` runs every pair in-process.
USUAL = [("llama-mixed", 1), ("qwen3-moe-fp8", 2)]


def parameters(pairs, usual):
    return [
        pytest.param(*pair, marks=() if pair in usual else pytest.mark.exhaustive) for pair in pairs
    ]


@pytest.mark.parametrize(
    ("name", "shards"), parameters([(name, count) for name in MODELS for count in (1, 2)], USUAL)
)
def test_float32_gives_the_expected_tokens_and_logprobs(name, shards):
    checkpoint = f"floats/models/{name}"
    expected = Expected(checkpoint)
    with Launch(FIXTURES / checkpoint, "--dtype", "float32", "--num-shard", shards) as launch:
        details = expected.ask(launch.client())
        assert len(launch.shards()) == shards
    assert token_ids(details["tokens"]) == expected.greedy_ids
    errors = expected.prompt_errors(details) + expected.generated_errors(details)
    assert np.max(errors) <= MAX_FLOAT32_ERROR


@pytest.mark.parametrize(
    ("method", "bits"), parameters([("eetq", 8), ("bitsandbytes-nf4", 4)], [("eetq", 8)])
)
def test_a_real_model_that_is_quantized_at_load_still_answers(method, bits):
    with Launch(SMOLLM2, "--quantize", method) as launch:
        question = chat_prompt("What is the capital of France?")
        answer = launch.client().generate(question, max_new_tokens=12)
    assert "Paris" in answer["generated_text"]
    log = "\n".join(launch.log)
    assert f"Weights   {method}, {bits}." in log
    assert "dense weights are slow" not in log
