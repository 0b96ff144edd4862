"""Several shards on one machine give the answers that transformers computes."""

import os
import signal
from contextlib import ExitStack
from ipaddress import ip_address

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from checkpoint_files import shards_up_to
from dequantized import load_into_transformers
from expected import MAX_FLOAT32_ERROR, Expected, every_checkpoint
from harness import COUNTING, FIXTURES, Launch, token_ids
from text_generation_server.checkpoint import Checkpoint

PROMPT = "The history of the printing press begins in Mainz, where a goldsmith " * 4


def sharded(model, count):
    return Launch(model, "--num-shard", count, "--dtype", "float32")


def assert_listens_only_on_loopback(launch):
    sockets = [s for pid in launch.shards() for s in psutil.Process(pid).net_connections()]
    hosts = [ip_address(s.laddr.ip) for s in sockets if s.status == psutil.CONN_LISTEN]
    assert hosts, "Gloo listens"
    assert all(host.is_loopback for host in hosts)


# `test_fixture_answers.py` splits every fixture over 2 and 4 shards in-process.
@pytest.mark.parametrize("checkpoint", every_checkpoint("exl2/qwen2-exl2"))
def test_fixtures_at_2_and_4_shards_side_by_side(checkpoint):
    expected, counts = Expected(checkpoint), {2, shards_up_to(4, FIXTURES / checkpoint)}
    with ExitStack() as stack:
        launches = {n: stack.enter_context(sharded(FIXTURES / checkpoint, n)) for n in counts}
        for count, launch in launches.items():
            details = expected.ask(launch.client())
            assert len(launch.shards()) == count
            assert_listens_only_on_loopback(launch)
            assert token_ids(details["tokens"]) == expected.greedy_ids
            error = np.max(expected.prompt_errors(details) + expected.generated_errors(details))
            assert error <= MAX_FLOAT32_ERROR[checkpoint.split("/")[0]]


def assert_answers_as_transformers(client, directory, tolerance):
    details = client.generate(PROMPT, max_new_tokens=12, decoder_input_details=True)["details"]
    tokens = details["prefill"] + details["tokens"]
    ids, prompt_length = torch.tensor(token_ids(tokens)), len(details["prefill"])
    with torch.no_grad():
        logits = load_into_transformers(Checkpoint.open(str(directory)))(ids[None]).logits[0, :-1]
    logprobs = logits[:, : len(AutoTokenizer.from_pretrained(directory))].log_softmax(dim=1)

    assert ids[prompt_length:].equal(logprobs[prompt_length - 1 :].argmax(dim=1))
    served = torch.tensor([token["logprob"] for token in tokens[1:]])
    assert (served - logprobs.gather(1, ids[1:, None])[:, 0]).abs().max() <= tolerance


def test_a_count_that_cannot_work_is_refused_before_any_shard_starts(smollm2_exl2):
    with sharded(smollm2_exl2, 10) as launch:
        assert "from 1 to 9 (the heads divide evenly among 1, 3, 9)" in launch.finish(1)
        assert not any("shard-0" in line for line in launch.log)


def test_smollm2_at_3_shards_answers_outlives_a_shard_and_stops_cleanly(smollm2_exl2):
    with sharded(smollm2_exl2, 3) as launch:
        client = launch.client()
        assert_answers_as_transformers(client, smollm2_exl2, MAX_FLOAT32_ERROR["exl2"])

        request = {"max_new_tokens": 40, "seed": 5, "temperature": 0.5, "repetition_penalty": 1.05}
        undisturbed = list(client.stream(COUNTING, **request))
        events = client.stream(COUNTING, **request)
        first = next(events)
        os.kill(max(launch.shards()), signal.SIGKILL)
        assert [first, *events] == undisturbed
        launch.wait_for("Restarting the shards: crash 1")

        launch.process.terminate()
        launch.finish(0)
        assert not any("crash 2" in line for line in launch.log)
