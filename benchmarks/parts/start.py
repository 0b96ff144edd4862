"""A second start against the first, and decode on mapped weights against copied ones."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import cache
from benchmarks.commands import BenchmarkError
from benchmarks.parts.subject import Subject
from benchmarks.results import Contrast, Feature
from benchmarks.servers import Server
from benchmarks.streams import Stream, read_stream, require_same
from benchmarks.turns import alone, in_turns, wait_until_idle
from benchmarks.workloads import WORKLOADS, Metric, WorkloadName


def measure(subject: Subject, rounds: int) -> Iterator[Contrast]:
    """A start lasts until the first token of a request, so that no work can be put off unseen.

    The first start of a round has an empty weight cache. The checkpoint is in the page cache, and
    what the shard converts once for a checkpoint, such as its tokenizer, is there already.
    """
    with subject.serve("converting"):
        pass
    firsts, seconds = [], []
    with subject.serve("copied") as copied:
        expected = _greet(copied)

        def time_to_first_token(server: Server) -> float:
            stream = _greet(server)
            require_same([stream], [expected], Feature.SECOND_START)
            return server.ready_seconds + stream.arrivals[0]

        for number in range(rounds):
            with cache.scratch() as folder:
                with subject.serve("first start", weight_cache=folder) as server:
                    firsts.append(time_to_first_token(server))
                    wait_until_idle(server)
                with subject.serve("mapped", weight_cache=folder) as server:
                    seconds.append(time_to_first_token(server))
                    _require_mapped(server, folder)
                    if number == rounds - 1:
                        yield _decode(subject, server, copied, 2 * rounds)
    uncached = copied.ready_seconds + expected.arrivals[0]
    note = f"{median(seconds) / uncached:.2f}x the {uncached:.1f} s of a start with the cache off"
    yield subject.contrast(Feature.SECOND_START, "s", seconds, firsts, note)


def _greet(server: Server) -> Stream:
    body = {"inputs": "Good morning,", "parameters": {"max_new_tokens": 8}}
    return read_stream(f"{server.url}/generate_stream", body)


def _require_mapped(server: Server, folder: Path) -> None:
    paths = (Path(each.path) for shard in server.shards for each in shard.memory_maps())
    if not any(path.is_relative_to(folder.resolve()) for path in paths):
        raise BenchmarkError(f"The second start mapped nothing in {folder}:\n{server.log_tail()}")


def _decode(subject: Subject, mapped: Server, copied: Server, rounds: int) -> Contrast:
    workload = WORKLOADS[WorkloadName.DECODE]
    rates: dict[Server, list[float]] = {mapped: [], copied: []}
    wait_until_idle(mapped)
    for number, server in in_turns([*rates], rounds):
        with alone(server, rates, f"round {number + 1}/{rounds}") as figures:
            rates[server].append(workload.measure(server.url)[Metric.DECODE])
            figures.append(f"decode {rates[server][-1]:.1f}")
    return subject.contrast(Feature.MAPPED_DECODE, "tokens/s", rates[mapped], rates[copied])
