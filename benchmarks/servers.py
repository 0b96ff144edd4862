"""Shardline and its peers, as child processes on free loopback ports."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import psutil

from benchmarks import host, peer
from benchmarks.commands import Argument, BenchmarkError, last_lines, program
from benchmarks.openvino import environment
from benchmarks.workloads import Capacity

_START_SECONDS = 300
_STOP_SECONDS = 20
# To save a checkpoint of a recurrent state, llama-server would split the prompt's batch.
_NO_PROMPT_CACHE: tuple[Argument, ...] = (
    *("--no-cache-prompt", "--cache-ram", 0, "--ctx-checkpoints", 0),
)


@dataclass(frozen=True)
class Server:
    name: str
    process: psutil.Process
    log: Path
    url: str
    ready_seconds: float

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    @property
    def shards(self) -> list[psutil.Process]:
        return [child for child in self.process.children() if "serve" in child.cmdline()]

    @property
    def router(self) -> psutil.Process:
        (found,) = set(self.process.children()).difference(self.shards)
        return found

    def logged(self, pattern: str) -> re.Match[str]:
        match = re.search(pattern, self.log.read_text(errors="replace"))
        if match is None:
            raise BenchmarkError(f"The log of {self.name} has no line like {pattern!r}")
        return match

    def log_tail(self) -> str:
        return last_lines(self.log.read_text(errors="replace"))

    def cpu_seconds(self) -> float:
        return sum(times.user + times.system for times in (p.cpu_times() for p in self.processes))


def shardline(
    checkpoint: Path,
    capacity: Capacity,
    flags: Sequence[Argument],
    variables: Mapping[str, str] | None = None,
    weight_cache: Path | None = None,
) -> AbstractContextManager[Server]:
    """Without `weight_cache` the weights are copied. The user's own cache is never touched."""
    cache = {"WEIGHT_CACHE_DIR": str(weight_cache)} if weight_cache else {"WEIGHT_CACHE_SIZE": "0"}
    command: list[Argument] = [
        *(program("text-generation-launcher"), "--model-id", checkpoint, *flags),
        *("--hostname", "127.0.0.1", "--port", 0, "--max-batch-total-tokens", capacity.tokens),
    ]
    read_into_page_cache(checkpoint)
    return _serve(checkpoint.name, command, {**cache, **(variables or {})})


def embedder(model_id: str, flags: Sequence[Argument]) -> AbstractContextManager[Server]:
    """Shardline with a model that has no KV cache to size."""
    launcher = program("text-generation-launcher")
    command = [launcher, "--model-id", model_id, *flags, "--hostname", "127.0.0.1", "--port", "0"]
    return _serve(model_id, command, {"WEIGHT_CACHE_SIZE": "0"})


def shardline_kernels(server: Server) -> str:
    return server.logged(r"Device +(.+)")[1]


def reset_router_peak_memory(server: Server) -> int:
    """Lowers the peak to what the router holds now, and returns that."""
    Path(f"/proc/{server.router.pid}/clear_refs").write_text("5")
    return host.peak_memory(server.router)


def metrics(server: Server) -> dict[str, float]:
    """Maps each series of /metrics, as `name{labels}`, to its value."""
    with urlopen(f"{server.url}/metrics") as response:
        lines = response.read().decode().splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
    return {name: float(value) for name, value in samples}


def describe_drafts(server: Server, earlier: Mapping[str, float]) -> str:
    """How many draft tokens have been accepted since the `earlier` metrics."""
    now = metrics(server)

    def count(series: str) -> int:
        return round(now.get(f"shardline_{series}", 0) - earlier.get(f"shardline_{series}", 0))

    right, wrong = (count(f'guessed_tokens{{outcome="{each}"}}') for each in ("right", "wrong"))
    own, drafted = (count(f'proposer_tokens{{kind="{each}"}}') for each in ("accepted", "drafted"))
    # The others come from n-gram look-up, which goes on beside a draft model.
    of_model = f", {own} of {drafted} from the draft model" if drafted else ""
    return f"{right} of {right + wrong} draft tokens accepted{of_model}"


def prefix_cache_tokens(server: Server) -> int:
    """How many tokens of earlier requests an idle server holds in its prefix cache."""
    values = metrics(server)
    cached, free = (values[f'shardline_kv_cache_blocks{{state="{s}"}}'] for s in ("cached", "free"))
    return round(values["tgi_batch_max_total_tokens"] * cached / (cached + free))


def kv_bytes_per_token(server: Server) -> float:
    tokens, mebibytes = server.logged(r"KV cache +(\d+) tokens, (\d+) MiB").groups()
    return int(mebibytes) * 2**20 / int(tokens)


@contextmanager
def llama_cpp(
    gguf: Path, capacity: Capacity, threads: int, extra_flags: Sequence[str]
) -> Iterator[Server]:
    command: list[Argument] = [
        *(peer.binary("llama-server"), "--model", gguf, "--threads", threads),
        *("--host", "127.0.0.1", "--port", 0, "-np", capacity.sequences, "-c", capacity.tokens),
        *(() if capacity.prompts_recur else _NO_PROMPT_CACHE),
        # The lowest level that lists the instruction sets. It logs nothing for each token.
        *("--verbosity", 4),
        *extra_flags,
    ]
    with _serve("llama.cpp", command) as server:
        kernels = llama_cpp_kernels(server)
        if not re.search(r"\b(AVX2|DOTPROD) = 1", kernels):
            raise BenchmarkError(
                f"llama.cpp has neither AVX2 nor NEON dot products ({kernels}), so a ratio would "
                f"mean nothing; if the processor has them, delete {peer.tree()} to rebuild it"
            )
        yield server


def llama_cpp_kernels(server: Server) -> str:
    return server.logged(r"system_info: (.+)")[1].strip(" |")


def llama_cpp_kv_bytes(server: Server) -> int:
    """llama.cpp clears its whole KV cache at start-up, so all of it is resident."""
    return round(float(server.logged(r"KV buffer size = +([\d.]+) MiB")[1]) * 2**20)


def openvino(model: Path, capacity: Capacity, threads: int) -> AbstractContextManager[Server]:
    command = [
        *(*environment.script("server.py"), model, "--threads", threads),
        *("--cache-tokens", capacity.tokens),
        *(["--prefix-caching"] if capacity.prompts_recur else []),
    ]
    return _serve("OpenVINO", command)


@contextmanager
def running(
    command: Sequence[Argument], variables: Mapping[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Yields the process and its log file, and stops the process afterwards."""
    with tempfile.NamedTemporaryFile(prefix="benchmark-", suffix=".log") as file:
        words, env = [str(word) for word in command], {**os.environ, **(variables or {})}
        process = subprocess.Popen(
            words, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
        try:
            yield process, Path(file.name)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def _serve(
    name: str, command: Sequence[Argument], variables: Mapping[str, str] | None = None
) -> Iterator[Server]:
    started = time.monotonic()
    with running(command, variables) as (process, log):
        url = _wait_for_url(name, process, log)
        yield Server(name, psutil.Process(process.pid), log, url, time.monotonic() - started)


def _wait_for_url(name: str, process: subprocess.Popen[bytes], log: Path) -> str:
    """Each server announces its address only once the model is ready."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if match := re.search(r"[Ll]istening on (http://\S+)\s", log.read_text(errors="replace")):
            return match[1]
        time.sleep(0.02)
    raise BenchmarkError(f"{name} did not start:\n{last_lines(log.read_text(errors='replace'))}")


def read_into_page_cache(checkpoint: Path) -> None:
    for path in checkpoint.iterdir() if checkpoint.is_dir() else [checkpoint]:
        with path.open("rb") as file:
            while file.read(2**24):
                pass
