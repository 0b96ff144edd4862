"""Each family of vision models against transformers, on tiny random weights."""

import pytest

from harness import Launch
from vision_models import CASES, greedy, noise, save_vision_model, user

FIRST, SECOND = noise(1, 96, 48), noise(2, 40, 56)
NEW_TOKENS = 6
TOLERANCE = 1e-3


def check(client, oracle, messages):
    """Returns the usage."""
    prompt, _, logprobs = greedy(*oracle, messages, NEW_TOKENS)
    body = {"messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
    assert [it["id"] for it in client.reply("/chat_tokenize", body)["tokenize_response"]] == prompt
    reply = client.reply("/v1/chat/completions", body | {"logprobs": True, "ignore_eos": True})
    actual = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert actual == pytest.approx(logprobs, abs=TOLERANCE)
    return reply["usage"]


def check_two_turns(client, oracle):
    messages = [user("Compare ", FIRST, " with", SECOND)]
    first = check(client, oracle, messages)
    messages += [{"role": "assistant", "content": "They differ."}, user(SECOND, "And this one?")]
    cached = check(client, oracle, messages)["prompt_tokens_details"]["cached_tokens"]
    assert cached > first["prompt_tokens"] / 2
    assert client.metric("shardline_images", outcome="encoded") == 2


@pytest.mark.parametrize("case", CASES)
def test_two_turns_in_small_chunks_match_transformers(tmp_path, case):
    oracle = save_vision_model(tmp_path, case)
    flags = ["--dtype", "float32", "--max-batch-prefill-tokens", 24, "--speculate", 2]
    with Launch(tmp_path, *flags) as launch:
        check_two_turns(launch.client(), oracle)


@pytest.mark.parametrize(
    ("backend", "flags"), [("cpu", ["--num-shard", 2]), ("cuda", ["--max-total-tokens", 256])]
)
def test_mrope_and_deepstack_on_two_shards_and_on_cuda(tmp_path, backend, flags):
    oracle = save_vision_model(tmp_path, "qwen3-vl")
    dtype = ["--dtype", "float32"]
    with Launch(tmp_path, *dtype, *flags, backend=backend) as launch:
        if backend == "cpu":  # A photo gets about one token for each 8 x 8 of a million pixels.
            body = {"messages": [user(noise(3, 1600, 1600))]}
            tokens = launch.client().reply("/chat_tokenize", body)["tokenize_response"]
            assert len(tokens) == pytest.approx((1 << 20) / 64, rel=0.01)
        check(launch.client(), oracle, [user("Look: ", SECOND, " What is it?")])
