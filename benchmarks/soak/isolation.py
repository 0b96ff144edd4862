"""Measures the memory and latency that each kind of costly request costs a fresh server."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from benchmarks import host, servers
from benchmarks.commands import BenchmarkError, progress
from benchmarks.soak import clients, costly
from benchmarks.soak.cases import Case, json_case
from benchmarks.streams import read_stream
from benchmarks.workloads import Capacity

_CAPACITY = Capacity(sequences=8, tokens=8192)
_SHORT = json_case("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}})
# The first grammar indexes the vocabulary, once for the life of the server.
_FIRST_GRAMMAR = json_case(
    "/generate", {"inputs": "Hi", "parameters": {"grammar": {"type": "regex", "value": "a"}}}
)
_STREAM = {"prompt": "1, 2, 3,", "max_tokens": 100, "ignore_eos": True, "stream": True}
_ROUNDS = 9
# The stream is timed after the prompts, which cost it a step with or without a grammar.
_PREFILL_SECONDS = 0.3
_MIN_SHARE_OF_SPEED = 0.8
_MAX_SECONDS_TO_WAIT = 0.5


class _Finding(NamedTuple):
    text: str
    is_met: bool


_Scenario = Callable[[str], Coroutine[Any, Any, list[_Finding]]]


def report(checkpoint: Path) -> list[str]:
    """Prints a line for each scenario, and returns the targets that were missed."""
    scenarios: list[tuple[str, float, _Scenario]] = [
        ("16 chats with 280,000 objects in a schema", 50, _beside(costly.wide_schema(), 16)),
        ("A hard regular expression for 4 choices", 100, _hard_regex),
        ("8 prompts of 1.9 MB", 50, _beside(costly.long_prompt(), 8)),
        (f"{costly.NUM_UPLOADS} unfinished uploads", 128, _uploads),
    ]
    missed = []
    for name, max_megabytes, scenario in scenarios:
        progress.print(f"Sending: {name}")
        with servers.shardline(checkpoint, _CAPACITY, ["--backend", "cpu"]) as server:
            asyncio.run(_send_all(server.url, [_FIRST_GRAMMAR]))
            idle = servers.reset_router_peak_memory(server)
            findings = asyncio.run(scenario(server.url))
            growth = (host.peak_memory(server.router) - idle) / 1e6
        findings.insert(0, _Finding(f"the router grew by {growth:.0f} MB", growth < max_megabytes))
        print(f"{name}: {'; '.join(finding.text for finding in findings)}")
        missed += [f"{name}: {finding.text}" for finding in findings if not finding.is_met]
    return missed


async def _send_all(url: str, cases: list[Case]) -> None:
    async with clients.open_session(url) as session:
        replies = await asyncio.gather(*(clients.send(session, case) for case in cases))
    for case, reply in zip(cases, replies, strict=True):
        if reply.status != case.status:
            raise BenchmarkError(f"{case.route} answered {reply}, and not {case.status}")


async def _short_prompt(url: str) -> _Finding:
    sent = time.perf_counter()
    await _send_all(url, [_SHORT])
    seconds = time.perf_counter() - sent
    return _Finding(f"a short prompt took {seconds:.2f} s", seconds < _MAX_SECONDS_TO_WAIT)


def _beside(case: Case, count: int) -> _Scenario:
    async def scenario(url: str) -> list[_Finding]:
        _, finding = await asyncio.gather(_send_all(url, [case] * count), _short_prompt(url))
        return [finding]

    return scenario


async def _uploads(url: str) -> list[_Finding]:
    async with costly.unfinished_uploads(url):
        return [await _short_prompt(url)]


async def _hard_regex(url: str) -> list[_Finding]:
    async def decode_rate() -> float:
        stream = await asyncio.to_thread(read_stream, f"{url}/v1/completions", _STREAM)
        return stream.decode_rate

    ratios = []
    for _ in range(_ROUNDS):
        before = await decode_rate()
        hard = asyncio.create_task(_send_all(url, [costly.hard_regex(max_tokens=100)]))
        await asyncio.sleep(_PREFILL_SECONDS)
        beside = await decode_rate()
        if hard.done():
            raise BenchmarkError("The hard request ended before the stream that it should slow")
        await hard
        ratios.append(beside / mean([before, await decode_rate()]))
    share = median(ratios)
    text = f"a stream kept {share:.0%} of its speed ({min(ratios):.0%} to {max(ratios):.0%})"
    return [_Finding(text, share >= _MIN_SHARE_OF_SPEED)]
