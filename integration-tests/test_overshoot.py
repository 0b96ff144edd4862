"""With two steps in flight, the step after a request's last token is already running.

Its token must reach nobody, and what it writes must not harm whoever gets the slot and the blocks.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from expected import Expected
from harness import FIXTURES, Launch, token_ids

CHECKPOINT = "exl2/qwen2-exl2"
EXPECTED = Expected(CHECKPOINT)
CONTEXT = 512

# The greedy answer's eleventh token is " T", and the twelfth "ir". The fourteenth becomes the EOS.
EOS_LENGTH = 14
ENDINGS = [
    ({"max_new_tokens": 1}, "length", 1),
    ({"max_new_tokens": 2}, "length", 2),
    ({"max_new_tokens": 100, "stop": ["end"]}, "stop_sequence", 1),
    ({"max_new_tokens": 100, "stop": [" Ti"]}, "stop_sequence", 12),
    ({"max_new_tokens": 13, "stop": [" Ti"]}, "stop_sequence", 12),
    ({"max_new_tokens": 100}, "eos_token", EOS_LENGTH),
    ({"max_new_tokens": EOS_LENGTH + 1}, "eos_token", EOS_LENGTH),
]


@pytest.fixture(scope="module")
def client(backend, tmp_path_factory):
    model = shutil.copytree(FIXTURES / CHECKPOINT, tmp_path_factory.mktemp("eos") / "model")
    eos = {"eos_token_id": EXPECTED.greedy_ids[EOS_LENGTH - 1]}
    (model / "generation_config.json").write_text(json.dumps(eos))
    # Two slots, so that each is taken again as soon as it is free.
    flags = ["--dtype", "float32", "--max-batch-size", 2, "--max-batch-total-tokens", CONTEXT]
    with Launch(model, *flags, backend=backend) as launch:
        yield launch.client()


def assert_ends(client, parameters, reason, length):
    events = list(client.stream(EXPECTED.prompt, **parameters))
    details = events[-1]["details"]

    assert token_ids(event["token"] for event in events) == EXPECTED.greedy_ids[:length]
    assert (details["finish_reason"], details["generated_tokens"]) == (reason, length)


def disconnect(client):
    body = {"prompt": [100] * 40, "max_tokens": CONTEXT - 40, "ignore_eos": True, "stream": True}
    events = client.events("/v1/completions", body)
    next(events)
    events.close()


def assert_fills_the_cache(client):
    """It needs every block, and a step too many would pass the end of the model's context."""
    body = {"prompt": [100] * (CONTEXT - 4), "max_tokens": 4, "ignore_eos": True}
    assert client.reply("/v1/completions", body)["usage"]["total_tokens"] == CONTEXT


def test_the_cpu_backend_keeps_two_steps_in_flight():
    from text_generation_server.backends.cpu import CpuBackend  # slow to import

    assert CpuBackend.max_steps_in_flight == 2, "the other tests here would prove nothing"


def test_a_stream_stops_at_its_last_token(client):
    for ending in ENDINGS:
        assert_ends(client, *ending)
    assert_fills_the_cache(client)


def test_requests_that_end_or_leave_do_not_disturb_the_next(client):
    with ThreadPoolExecutor(6) as pool:
        calls = []
        for ending in ENDINGS * 4:
            calls += [pool.submit(assert_ends, client, *ending), pool.submit(disconnect, client)]
        for call in calls:
            call.result()
    assert_fills_the_cache(client)
