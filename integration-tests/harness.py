"""Runs the real launcher and talks to it over HTTP."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

FIXTURES = Path(__file__).parents[1] / "server" / "tests" / "fixtures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# SmolLM2 goes on counting, so a request with this prompt runs to its token limit.
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"

# Seconds. Only a hang takes this long.
TIMEOUT = 300


def program(name):
    """Looks beside the interpreter first, then on PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    found = shutil.which(name, path=path)
    assert found, f"{name} is neither beside {sys.executable} nor on PATH; run `make install`"
    return found


@functools.cache
def has_gpu():
    import torch  # slow to import

    return torch.cuda.is_available()


def chat_prompt(question):
    """The question in SmolLM2's chat format."""
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def token_ids(tokens):
    return [token["id"] for token in tokens]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class Client:
    """Plain HTTP. `post` returns any response; the other methods insist on success."""

    def __init__(self, url, api_key=None):
        self.url = url
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def get(self, route):
        return requests.get(self.url + route, timeout=TIMEOUT)

    def post(self, route, body, stream=False):
        return requests.post(
            self.url + route, json=body, headers=self._headers, stream=stream, timeout=TIMEOUT
        )

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            # The parser adds this suffix to counters.
            if sample.name.removesuffix("_total") == name and sample.labels == labels
        )
        return value

    @contextmanager
    def expecting_drafts(self, name="shardline_guessed_tokens", **labels):
        """A counter of draft tokens must grow: by default, that of all which were verified."""
        series = [labels] if labels else [{"outcome": "right"}, {"outcome": "wrong"}]
        before = sum(self.metric(name, **each) for each in series)
        yield
        assert sum(self.metric(name, **each) for each in series) > before, "there were no drafts"

    def generate(self, inputs, **parameters):
        body = {"inputs": inputs, "parameters": {"details": True, **parameters}}
        return self.reply("/generate", body)

    def stream(self, inputs, **parameters):
        body = {"inputs": inputs, "parameters": {"details": True, **parameters}}
        return self.events("/generate_stream", body)

    def reply(self, route, body):
        response = self.post(route, body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, route, body):
        """Yields server-sent events as they arrive. Closing the generator disconnects."""
        with self.post(route, body, stream=True) as response:
            assert response.status_code == 200, response.text
            assert response.headers["content-type"].startswith("text/event-stream")
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data: "):
                    data = line.removeprefix(b"data: ").decode()
                    yield data if data == "[DONE]" else json.loads(data)


class Server:
    """One run of a program that serves HTTP. Leaving the `with` block ends it."""

    def __init__(self, command, env=None):
        self.log = []
        self._scratch = tempfile.TemporaryDirectory()
        # With a weight cache of its own, a run is a first start whichever tests came before.
        own = {"TMPDIR": self._scratch.name, "WEIGHT_CACHE_DIR": f"{self._scratch.name}/weights"}
        self.process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **own, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            # The session's id then marks every descendant, orphans included.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._reader.join()
        self.process.stdout.close()
        self._scratch.cleanup()

    def _read_log(self):
        for line in self.process.stdout:
            self.log.append(line.rstrip("\n"))
            print(line, end="")  # pytest shows it with a failure

    def wait_for(self, pattern):
        """Returns the first match of a regular expression in the log."""

        def search():
            return re.search(pattern, "\n".join(self.log))

        wait_until(lambda: search() or not self._reader.is_alive())
        assert search(), f"the program ended without logging {pattern!r}: {self.log[-1:]}"
        return search()

    def client(self, api_key=None):
        """Waits until the server is ready."""
        self.wait_for("Connected")
        return Client(self.wait_for(r"Listening on (http://[\d.:]+)")[1], api_key)

    def finish(self, code):
        """Expects an exit with `code` that leaves nothing behind, and returns the last line."""
        assert self.process.wait(TIMEOUT) == code
        assert self.processes() == {}
        assert list(Path(self._scratch.name).glob("shardline-*")) == []
        self._reader.join()
        return self.log[-1]

    def processes(self):
        """The command line of each live process of this launch, by process id."""
        found = {}
        for directory in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                state, _, _, session, *_ = (directory / "stat").read_text().split(") ")[-1].split()
                if int(session) == self.process.pid and state != "Z":
                    found[int(directory.name)] = (directory / "cmdline").read_text().split("\0")
        return found


class Launch(Server):
    """One run of the launcher, on a free loopback port.

    The backend is always named, so that a test means the same on a machine with a GPU.
    """

    def __init__(self, model, *flags, backend="cpu", port=0, env=None, wrapper=()):
        address = ["--hostname", "127.0.0.1", "--port", port]
        flags = ["--model-id", model, "--backend", backend, *address, *flags]
        if backend == "cuda" and "--num-shard" not in flags:
            flags += ["--num-shard", 1]
        if backend == "cuda" and not has_gpu():
            env = {"TRITON_INTERPRET": "1", **(env or {})}
        super().__init__([*wrapper, program("text-generation-launcher"), *flags], env)

    def shards(self):
        return [pid for pid, command in self.processes().items() if "serve" in command]

    @contextmanager
    def holding(self, count, then=signal.SIGCONT):
        """Stops a shard until the block has sent `count` requests, so that they start together.

        Without this, how far requests overlap depends on when their threads happen to run.
        """
        client = self.client()
        shard, earlier = self.shards()[0], client.metric("tgi_request_count")
        os.kill(shard, signal.SIGSTOP)
        try:
            yield
            wait_until(lambda: client.metric("tgi_request_count") == earlier + count)
        finally:
            os.kill(shard, then)
