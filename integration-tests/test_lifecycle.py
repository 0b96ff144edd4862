"""Signals and crashes while the server works."""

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


def test_killing_the_launcher_leaves_no_process(backend):
    with Launch(FIXTURES / "exl2/qwen2-exl2", backend=backend) as launch:
        launch.client()
        assert len(launch.processes()) == 3
        launch.process.kill()

        wait_until(lambda: launch.processes() == {})
