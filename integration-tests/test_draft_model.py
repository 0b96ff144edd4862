"""A server with a draft model gives the answers of one without.

The model is dense, and drafts for itself: the draft model's copy is rounded, and so is cheaper.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import SMOLLM2, Launch, chat_prompt, wait_until

REQUESTS = [
    {"inputs": chat_prompt("Why is the sky blue?"), "top_n_tokens": 2},
    {"inputs": chat_prompt("Why is the sea salty?"), "temperature": 0.7, "seed": 1},
    {"inputs": "def fibonacci(n):", "repetition_penalty": 1.1, "decoder_input_details": True},
    {"inputs": "A date:", "grammar": {"type": "regex", "value": r" \d{4}-\d\d-\d\d"}},
]


def answers(client, each=map):
    return list(each(lambda request: client.generate(**request, max_new_tokens=24), REQUESTS))


def drafted_answers(client, each=map):
    with client.expecting_drafts("shardline_proposer_tokens", kind="accepted"):
        return answers(client, each)


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_drafts_change_no_answer_alone_in_a_batch_or_after_a_crash(shards):
    flags = [SMOLLM2, "--num-shard", shards]
    with Launch(*flags) as launch:
        expected = answers(launch.client())

    flags += ["--draft-model", SMOLLM2, "--always-draft"]
    with Launch(*flags) as launch, ThreadPoolExecutor(4) as pool:
        client = launch.client()
        launch.wait_for("Drafts +up to 7 tokens, from a llama draft model")
        assert drafted_answers(client) == expected
        assert drafted_answers(client, pool.map) == expected

        os.kill(launch.shards()[0], signal.SIGKILL)
        wait_until(lambda: client.metric("shardline_recoveries") > 0)
        assert drafted_answers(client) == expected
