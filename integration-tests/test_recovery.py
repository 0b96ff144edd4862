"""The shard crashes or hangs while it generates."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import COUNTING, FIXTURES, Launch, wait_until

# Greedy and sampled, with and without state that a readmission has to rebuild.
REQUESTS = [
    {},
    {"repetition_penalty": 1.05},
    {"frequency_penalty": 0.05},
    {"top_n_tokens": 3},
    {"seed": 1, "temperature": 0.3},
    {"seed": 2, "temperature": 0.5, "top_p": 0.9},
    {"seed": 3, "temperature": 0.5, "top_k": 5},
    {"seed": 4, "temperature": 0.5, "typical_p": 0.9},
]
TOKENS = 80
# Recovery must not depend on what the log shows.
FLAGS = ["--shard-timeout", 4, "--log-level", "warn"]


def start_streams(client):
    """Returns once every stream has a token, with a function that reads them to their ends."""
    streams = [client.stream(COUNTING, max_new_tokens=TOKENS, **request) for request in REQUESTS]
    with ThreadPoolExecutor(len(streams)) as pool:
        firsts = list(pool.map(next, streams))
    return lambda: [[first, *events] for first, events in zip(firsts, streams, strict=True)]


@pytest.fixture(scope="module")
def launch(smollm2_exl2):
    """Shared by the tests that leave it serving."""
    with Launch(smollm2_exl2, *FLAGS) as launch:
        yield launch


@pytest.fixture(scope="module")
def undisturbed(server):
    streams = start_streams(server)()
    assert [len(events) for events in streams] == [TOKENS] * len(REQUESTS)
    return streams


def assert_all_in_flight(client):
    assert "\ntgi_queue_size 8\n" in client.get("/metrics").text, "a stream had ended already"


@pytest.mark.parametrize(
    ("sent", "cause"),
    [(signal.SIGKILL, "Shard 0 was killed by SIGKILL"), (signal.SIGSTOP, "no sign of life")],
    ids=["SIGKILL", "SIGSTOP"],
)
def test_streams_go_on_as_if_nothing_had_happened(launch, undisturbed, sent, cause):
    client = launch.client()
    finish = start_streams(client)
    (shard,) = launch.shards()
    os.kill(shard, sent)

    wait_until(lambda: client.get("/health").status_code == 503)
    launch.wait_for(cause)
    assert_all_in_flight(client)
    assert client.get("/health").json() == {"error": "unhealthy", "error_type": "healthcheck"}
    latecomer = list(client.stream(COUNTING, max_new_tokens=TOKENS))

    assert finish() == undisturbed
    assert latecomer == undisturbed[0]
    assert client.get("/health").status_code == 200
    assert shard not in launch.processes()


def test_sigterm_during_a_restart_still_drains(smollm2_exl2, undisturbed):
    with Launch(smollm2_exl2, *FLAGS) as launch:
        client = launch.client()
        finish = start_streams(client)
        os.kill(*launch.shards(), signal.SIGKILL)
        launch.wait_for("crash 1 in")
        wait_until(lambda: client.get("/health").status_code == 503)
        assert_all_in_flight(client)
        launch.process.terminate()

        assert finish() == undisturbed
        launch.finish(0)


def test_a_restart_that_cannot_load_fails_the_requests_and_the_launcher(tmp_path):
    model = shutil.copytree(FIXTURES / "exl2/qwen2-exl2", tmp_path / "model")
    with Launch(model, "--graceful-termination-timeout", 3600) as launch:
        client = launch.client()
        (model / "config.json").unlink()
        (shard,) = launch.shards()
        os.kill(shard, signal.SIGSTOP)
        response = client.post("/generate_stream", {"inputs": "Hello"}, stream=True)
        os.kill(shard, signal.SIGKILL)

        assert '"error_type":"generation"' in response.text
        last_line = launch.finish(1)
        assert "The restart failed" in last_line
        assert "config.json" in last_line
