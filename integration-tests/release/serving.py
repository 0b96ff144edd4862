"""What every way of installing the server has to do: stream the right tokens, and stop cleanly."""

import socket
import subprocess
from contextlib import contextmanager
from statistics import fmean

import requests

from expected import MAX_MEAN_DEFAULT_ERROR, Expected
from harness import FIXTURES, TIMEOUT, Client, token_ids, wait_until

CHECKPOINT = "exl2/llama-exl2"
MODEL = FIXTURES / CHECKPOINT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, **options):
    """A process that ends with the block. pytest shows its output with a failure."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(TIMEOUT)
            finally:
                process.kill()


def wait_until_healthy(url, process, route="/health"):
    def is_healthy():
        assert process.poll() is None, "it ended before it served"
        try:
            return requests.get(url + route, timeout=TIMEOUT).ok
        except requests.ConnectionError:
            return False

    wait_until(is_healthy)
    return Client(url)


def check_answers(client):
    """The server of MODEL agrees with transformers, and streams that same answer."""
    expected = Expected(CHECKPOINT)
    details = expected.ask(client)
    errors = expected.prompt_errors(details) + expected.generated_errors(details)
    assert fmean(errors) < MAX_MEAN_DEFAULT_ERROR
    events = client.stream(expected.prompt, max_new_tokens=len(expected.greedy_ids))
    assert [event["token"]["id"] for event in events] == token_ids(details["tokens"])
