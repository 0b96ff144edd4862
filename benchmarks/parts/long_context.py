"""One long prompt: its first token after a restart, and decode with each type of KV cache.

Prefill takes minutes, so each type of cache computes the prompt once. Later requests find it in
the prefix cache.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks import cache, servers
from benchmarks.commands import BenchmarkError, progress
from benchmarks.parts.subject import Subject
from benchmarks.results import Contrast, Feature
from benchmarks.servers import Server
from benchmarks.streams import Stream, read_stream, require_same
from benchmarks.turns import alone, in_turns, wait_until_idle

_COMPARED_TOKENS = 16
_TIMED_TOKENS = 1 + 64
_FEATURES = {
    "int8": (Feature.INT8_DECODE, Feature.INT8_TOKENS),
    "int4": (Feature.INT4_DECODE, Feature.INT4_TOKENS),
}


def measure(
    subject: Subject, prompt: list[int], restarts: int, dtypes: Sequence[str], decode_rounds: int
) -> Iterator[Contrast]:
    """Either half is left out if it has no rounds."""
    with cache.scratch() as folder:

        def serve() -> AbstractContextManager[Server]:
            flags = ("--prefix-cache-dir", folder / "prefixes") if restarts else ()
            return subject.serve("float16", *flags)

        if restarts:
            with serve() as server:
                cold = _first_answer(server, prompt)
            resumed = []
            for number in range(1 + restarts):
                if number == 0:
                    _drop_from_page_cache(folder)
                with serve() as server:
                    resumed.append(_first_answer(server, prompt))
            require_same(resumed, [cold] * len(resumed), Feature.RESUME)
            from_disk, *seconds = (stream.arrivals[0] for stream in resumed)
            note = (
                f"{len(prompt)} tokens; {cold.arrivals[0] / from_disk:.0f}x, or {from_disk:.2f} s, "
                "with the files not in the page cache"
            )
            yield subject.contrast(Feature.RESUME, "s", cold.arrivals[:1] * restarts, seconds, note)
        if decode_rounds:
            with serve() as server:
                yield from _compare_caches(subject, server, prompt, dtypes, decode_rounds)


def _compare_caches(
    subject: Subject, usual: Server, prompt: list[int], dtypes: Sequence[str], rounds: int
) -> Iterator[Contrast]:
    with ExitStack() as stack:
        others = [stack.enter_context(subject.serve(d, "--kv-cache-dtype", d)) for d in dtypes]
        rates: dict[Server, list[float]] = {server: [] for server in (usual, *others)}
        first = {server: _first_answer(server, prompt, _TIMED_TOKENS) for server in rates}
        wait_until_idle(usual)
        for number, server in in_turns([*rates], rounds):
            with alone(server, rates, f"round {number + 1}/{rounds}") as figures:
                stream = _complete(server, prompt, _TIMED_TOKENS)
                figures.append(f"decode {stream.decode_rate:.1f}")
            require_same([stream], [first[server]], f"{server.name} from the prefix cache")
            rates[server].append(stream.decode_rate)

        tokens = {server: [2**30 / servers.kv_bytes_per_token(server)] for server in rates}
        for server in others:
            speed, size = _FEATURES[server.name]
            note = f"after {len(prompt)} tokens"
            yield subject.contrast(speed, "tokens/s", rates[server], rates[usual], note)
            yield subject.contrast(size, "tokens/GiB", tokens[server], tokens[usual])


def _first_answer(server: Server, prompt: list[int], tokens: int = _COMPARED_TOKENS) -> Stream:
    stream = _complete(server, prompt, tokens)
    progress.print(f"  {server.name}: the first token came after {stream.arrivals[0]:.2f} s")
    return stream


def _complete(server: Server, prompt: list[int], tokens: int) -> Stream:
    """Each event is cut down to its token and log-probabilities, without the request's id."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    stream = read_stream(f"{server.url}/v1/completions", body | {"logprobs": 1, "stream": True})
    scored = [event["choices"][0]["logprobs"] for event in stream.events[:tokens]]
    if [len(each["tokens"]) if each else 0 for each in scored] != [1] * tokens:
        raise BenchmarkError(f"{server.name} did not send an event for each of {tokens} tokens")
    return replace(stream, events=scored, arrivals=stream.arrivals[:tokens])


def _drop_from_page_cache(folder: Path) -> None:
    """As a reboot would. Only pages that have been written out can be dropped."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
