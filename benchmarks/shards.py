"""Two shards against one: their speed on the 1.7B model, and layers of a 72B model's shape."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import models, servers
from benchmarks.cache import cached
from benchmarks.commands import Argument, BenchmarkError, program, progress
from benchmarks.cuda.setups import Shape
from benchmarks.models import Format, Model
from benchmarks.results import ShardingResult, ShardSpeed
from benchmarks.servers import Server
from benchmarks.streams import read_reply
from benchmarks.turns import in_turns
from benchmarks.workloads import WORKLOADS, Capacity, WorkloadName

_CAPACITY = Capacity(sequences=1, tokens=1024)

_QWEN2_72B = Shape(
    num_hidden_layers=3,
    hidden_size=8192,
    intermediate_size=29_568,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=152_064,
)
# Its weights are negligible, so it measures the memory of the shard process itself.
_TOY = replace(
    _QWEN2_72B, hidden_size=512, intermediate_size=512, num_attention_heads=8, vocab_size=512
)
_PROMPT, _NEW_TOKENS = "Two_shards,_one_answer:_0123456789", 8


class ShardCheck(StrEnum):
    SPEED = "speed"
    LARGE = "72b"


def measure_speed(threads: int) -> list[ShardSpeed]:
    """One shard has all the threads, and each of two has half."""
    if threads < 2:
        raise BenchmarkError("Timing two shards needs at least two threads")
    checkpoint, half = models.checkpoint(Model.LARGE, Format.EXL2), threads // 2
    with ExitStack() as stack:
        one, two, through_gloo = timed = [
            stack.enter_context(_serve(checkpoint, "--threads", 2 * half)),
            stack.enter_context(_serve(checkpoint, "--threads", half, "--num-shard", 2)),
            stack.enter_context(_serve_as_two_nodes(checkpoint, half)),
        ]
        speeds = []
        for name in (WorkloadName.DECODE, WorkloadName.PREFILL):
            workload = WORKLOADS[name]
            (metric,) = workload.rates
            rates: dict[Server, list[float]] = {server: [] for server in timed}
            for server in timed:
                workload.warm_up(server.url)
            for _, server in in_turns(timed, workload.rounds):
                rates[server].append(workload.measure(server.url)[metric])
            line = "  {}: one shard {:.1f}, two {:.1f}, two through Gloo {:.1f}"
            progress.print(line.format(metric, *(median(rates[server]) for server in timed)))
            speeds.append(ShardSpeed(metric, rates[one], rates[two], rates[through_gloo]))
    return speeds


def measure_72b_sharding() -> ShardingResult:
    large, toy = _random_exl2("qwen2-72b-3-layers", _QWEN2_72B), _random_exl2("qwen2-toy", _TOY)
    (bare,) = _ask(toy, 1).resident
    whole, split = _ask(large, 1), _ask(large, 2)
    if whole.token_ids != split.token_ids:
        raise BenchmarkError(f"One shard gave {whole.token_ids}, but two gave {split.token_ids}")
    return ShardingResult(
        max(abs(one - two) for one, two in zip(whole.logprobs, split.logprobs, strict=True)),
        whole_bytes=whole.resident[0] - bare,
        shard_bytes=[resident - bare for resident in split.resident],
    )


class _Answer(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    resident: list[int]
    """Each shard's anonymous resident bytes after the request. Its weights are not mapped."""


def _ask(checkpoint: Path, count: int) -> _Answer:
    """Scores the prompt's tokens, the generated ones, and the top five at each new position."""
    progress.print(f"Serving {checkpoint.name} with --num-shard {count}")
    with _serve(checkpoint, "--dtype", "float32", "--num-shard", count) as server:
        parameters = {
            "max_new_tokens": _NEW_TOKENS,
            "top_n_tokens": 5,
            "decoder_input_details": True,
        }
        details = read_reply(
            f"{server.url}/generate", {"inputs": _PROMPT, "parameters": parameters}
        )["details"]
        memory = [shard.memory_info() for shard in server.shards]
    tokens = details["prefill"][1:] + details["tokens"]
    likeliest = [token for top in details["top_tokens"] for token in top]
    logprobs = [token["logprob"] for token in tokens + likeliest]
    resident = [each.rss - each.shared for each in memory]
    return _Answer([token["id"] for token in tokens], logprobs, resident)


def _random_exl2(name: str, shape: Shape) -> Path:
    from benchmarks.cuda.checkpoints import write_exl2  # needs torch

    return cached(f"models/{name}-exl2", lambda path: write_exl2(shape, path))


def _serve(checkpoint: Path, *flags: Argument) -> AbstractContextManager[Server]:
    return servers.shardline(checkpoint, _CAPACITY, ["--backend", "cpu", *flags])


@contextmanager
def _serve_as_two_nodes(checkpoint: Path, threads: int) -> Iterator[Server]:
    """Runs both nodes on loopback, so the shards use Gloo without a network's latency."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags: list[Argument] = ["--backend", "cpu", "--threads", threads, "--nnodes", 2]
    flags += ["--master-addr", "127.0.0.1", "--master-port", port]
    secret = {"SHARD_SECRET": secrets.token_hex()}
    launcher = program("text-generation-launcher")
    with (
        servers.running([launcher, "--model-id", checkpoint, *flags, "--node-rank", 1], secret),
        servers.shardline(checkpoint, _CAPACITY, flags, secret) as server,
    ):
        yield server
