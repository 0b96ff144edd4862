"""Signals to the launcher."""

import os
import signal

import pytest
import requests

from harness import COUNTING, FIXTURES, Launch, wait_until


def test_sigterm_lets_a_stream_finish(smollm2_exl2):
    with Launch(smollm2_exl2) as launch:
        client = launch.client()
        events = client.stream(COUNTING, max_new_tokens=150)
        next(events)
        launch.process.terminate()
        *_, last = events

        assert last["details"]["finish_reason"] == "length"
        assert last["details"]["generated_tokens"] == 150
        assert launch.finish(0).endswith("Stopped")
        assert [line for line in launch.log if " WARN " in line or " ERROR " in line] == []
        with pytest.raises(requests.ConnectionError):
            client.get("/health")


def test_ctrl_c_while_loading_exits_cleanly(backend):
    with Launch(FIXTURES / "exl2/qwen2-exl2", backend=backend) as launch:
        wait_until(launch.shards)
        os.killpg(launch.process.pid, signal.SIGINT)

        assert launch.finish(0).endswith("Stopped")


def test_a_killed_launcher_leaves_nothing_in_the_way_of_the_next(backend, tmp_path_factory):
    model, sockets = FIXTURES / "exl2/qwen2-exl2", tmp_path_factory.mktemp("uds") / "s"
    with Launch(model, "--shard-uds-path", sockets, backend=backend) as launch:
        port = launch.client().url.rpartition(":")[2]
        assert len(launch.processes()) == 3
        os.kill(*launch.shards(), signal.SIGSTOP)
        launch.process.kill()

        wait_until(lambda: launch.processes() == {})

    with Launch(model, "--shard-uds-path", sockets, backend=backend, port=port) as launch:
        assert launch.client().get("/health").status_code == 200
