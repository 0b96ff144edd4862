"""Two launchers as two machines, each in a network namespace of its own."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np

from expected import MAX_FLOAT32_ERROR, Expected
from harness import FIXTURES, TIMEOUT, Launch, token_ids
from namespaces import two_machines

CHECKPOINT = "exl2/qwen2-exl2"
SECRET = "a-secret-for-the-test"
PORT_OF_SHARD_1 = 29502

# This runs in a new process, because gRPC's threads stay in the namespace where they started.
CALL_HEALTH = """
import sys, grpc
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
for secret in sys.argv[2:]:
    metadata = [("authorization", f"Bearer {secret}")] if secret else []
    call = channel.unary_unary("/shardline.v1.Shard/Health").future(b"", 60, metadata)
    print(call.code().name)
"""


@contextmanager
def two_nodes():
    """Yields the machines and their launches. The test runs on the first machine."""
    with two_machines() as machines, ExitStack() as stack:
        launches = []
        for rank, machine in enumerate(machines):
            flags = ["--nnodes", 2, "--node-rank", rank, "--master-addr", machines[0].address]
            flags += ["--dtype", "float32", "--threads", 1, "--shard-timeout", 5]
            with machine.entered():
                launch = Launch(FIXTURES / CHECKPOINT, *flags, env={"SHARD_SECRET": SECRET})
            launches.append(stack.enter_context(launch))
        with machines[0].entered():
            yield machines, launches


def start_stream(client):
    """Returns once it has a token, with many more to come."""
    events = client.stream("Once upon a time", max_new_tokens=200, seed=1, temperature=0.8)
    return next(events), events


def assert_fails(events):
    """The stream must end with an error, and neither hang nor look complete."""
    *_, last = events
    assert "error" in last


def test_two_nodes_answer_outlive_a_shard_and_end_when_one_is_killed():
    with two_nodes() as (machines, (leader, follower)):
        client, expected = leader.client(), Expected(CHECKPOINT)
        details = expected.ask(client)
        assert token_ids(details["tokens"]) == expected.greedy_ids
        error = np.max(expected.prompt_errors(details) + expected.generated_errors(details))
        assert error <= MAX_FLOAT32_ERROR["exl2"]

        shard_1 = f"{machines[1].address}:{PORT_OF_SHARD_1}"
        command = [sys.executable, "-c", CALL_HEALTH, shard_1, "", "a-guess", SECRET]
        codes = subprocess.check_output(command, text=True, timeout=TIMEOUT).split()
        assert codes == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]
        for launch in (leader, follower):
            assert SECRET not in f"{launch.processes()} {launch.log}"

        first, events = start_stream(client)
        undisturbed = [first, *events]
        first, events = start_stream(client)
        os.kill(*follower.shards(), signal.SIGKILL)
        assert [first, *events] == undisturbed
        leader.wait_for("Shard 1 was killed by SIGKILL")

        _, events = start_stream(client)
        follower.process.kill()
        assert_fails(events)
        assert f"Lost node 1 at {machines[1].address}" in leader.finish(1)


def test_a_cut_link_ends_both_nodes_with_the_cause():
    with two_nodes() as (machines, launches):
        _, events = start_stream(launches[0].client())
        machines[1].ip("link set cable down")
        assert_fails(events)
        for launch, other in zip(launches, (1, 0), strict=True):
            last_line = launch.finish(1)
            assert f"Lost node {other} at {machines[other].address}: nothing has" in last_line
