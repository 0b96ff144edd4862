"""`python -m benchmarks.soak`. It exits with 1 if any reply is wrong or a target is missed."""

import asyncio
import random
import resource
import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Annotated

import typer

from benchmarks import host, models, servers
from benchmarks.commands import Argument, BenchmarkError, progress, run_app
from benchmarks.models import Format, Model
from benchmarks.servers import Server
from benchmarks.soak import cases, clients, costly, isolation
from benchmarks.workloads import Capacity

_CONCURRENCY_LIMIT = 32
_NUM_CLIENTS = 10 * _CONCURRENCY_LIMIT
# Too small for a full batch, so blocks are evicted and requests queue all the time.
_CAPACITY = Capacity(sequences=_CONCURRENCY_LIMIT, tokens=2048)
_DISTINCT_REQUESTS = 400
_MALFORMED_SHARE = 0.1
_COSTLY_SHARE = 0.02
# The second and last fifths have no costly requests, so their memory shows what was left behind.
_PARTS_ARE_COSTLY = (True, False, True, True, False)
# The router aborts past this RLIMIT_DATA, which also counts the untouched parts of stacks.
_ROUTER_MEMORY_CAP = 768 << 20
_MIN_CHECKED_SHARE = 0.2
_MEMORY_SAMPLES = 100
_MAX_GROWTH = 5e6
_MAX_SECONDS_PER_REQUEST = 0.2


def soak(requests: Annotated[int, typer.Option(min=1000, max=1_000_000)] = 10_000) -> None:
    """Send mixed requests at ten times the concurrency limit, on loopback, and check each."""
    checkpoint, rng = models.checkpoint(Model.SMALL, Format.EXL2), random.Random(0)
    valid, malformed = cases.valid_cases(_DISTINCT_REQUESTS, rng), cases.malformed_cases()
    costly_cases = costly.mixed_cases()

    def choose_case(is_costly: bool) -> cases.Case:
        if is_costly and rng.random() < _COSTLY_SHARE:
            return rng.choice(costly_cases)
        return rng.choice(malformed if rng.random() < _MALFORMED_SHARE else valid)

    per_part = requests // len(_PARTS_ARE_COSTLY)
    parts = [[choose_case(is_costly) for _ in range(per_part)] for is_costly in _PARTS_ARE_COSTLY]
    faults = isolation.report(checkpoint)

    progress.print("Taking each answer alone, with no prefix cache and no speculation")
    uncached = {"PREFIX_CACHING": "0"}
    with servers.shardline(checkpoint, _CAPACITY, ["--backend", "cpu"], uncached) as server:
        answered = [case for case in valid + costly_cases if case.status == 200]
        solo = asyncio.run(clients.solo_replies(server.url, answered))

    flags: list[Argument] = ["--backend", "cpu", "--speculate", 3, "--always-draft"]
    flags += ["--max-concurrent-requests", _CONCURRENCY_LIMIT]
    with servers.shardline(checkpoint, _CAPACITY, flags) as server:
        server.router.rlimit(resource.RLIMIT_DATA, (_ROUTER_MEMORY_CAP,) * 2)
        processes = {"shard": server.shards[0], "router": server.router}
        memory: list[dict[str, int]] = []

        def on_progress(done: int) -> None:
            if done % (requests // _MEMORY_SAMPLES) == 0:
                memory.append({name: each.memory_info().rss for name, each in processes.items()})
            if done % 1000 == 0:
                progress.print(f"  {done} requests")

        started, max_seconds = time.monotonic(), requests * _MAX_SECONDS_PER_REQUEST
        load = _send_parts(server.url, parts, solo, on_progress)
        try:
            tally = asyncio.run(asyncio.wait_for(load, max_seconds))
        except TimeoutError:
            raise BenchmarkError(f"Requests were still open after {max_seconds:.0f} s") from None
        seconds = time.monotonic() - started
        print(f"{tally.outcomes.total()} requests of {_NUM_CLIENTS} clients in {seconds:.0f} s")
        faults += [*_report_replies(tally), *_report_server(server), *_report_memory(memory)]
        peak, cap = host.peak_memory(server.router) / 1e6, _ROUTER_MEMORY_CAP / 1e6
        print(f"The router's memory peaked at {peak:.0f} MB, under a cap of {cap:.0f} MB")
    if faults:
        raise BenchmarkError("\n".join([f"{len(faults)} faults, the first being:", *faults[:10]]))


async def _send_parts(
    url: str,
    parts: list[list[cases.Case]],
    solo: Mapping[cases.Case, clients.Reply],
    on_progress: Callable[[int], None],
) -> clients.Tally:
    """Each part ends before the next begins, or its slow requests would count in the next."""
    tally = clients.Tally()
    for part, is_costly in zip(parts, _PARTS_ARE_COSTLY, strict=True):
        load = clients.overload(url, part, solo, _NUM_CLIENTS, tally, on_progress)
        await (costly.beside_uploads(url, load) if is_costly else load)
    return tally


def _report_replies(tally: clients.Tally) -> list[str]:
    for outcome, count in tally.outcomes.most_common():
        print(f"  {count} {outcome}")
    print(f"  {tally.overloads} more attempts were refused as overloaded, and made again")
    if tally.outcomes[clients.RIGHT] < _MIN_CHECKED_SHARE * tally.outcomes.total():
        return [*tally.faults, "too few answers were checked"]
    return tally.faults


def _report_server(server: Server) -> list[str]:
    time.sleep(1)  # The last steps of clients that disconnected may still be running.
    metrics = servers.metrics(server)
    for name, value in sorted(metrics.items()):
        if name.startswith("shardline_"):
            print(f"{name} {value:.0f}")
    must_be_zero = ('shardline_kv_cache_blocks{state="used"}', "shardline_recoveries")
    faults = [f"{name} is not 0" for name in must_be_zero if metrics[name]]
    for outcome in ("right", "wrong"):
        if not metrics[f'shardline_guessed_tokens{{outcome="{outcome}"}}']:
            faults.append(f"no draft token was {outcome}")
    return faults


def _report_memory(samples: list[dict[str, int]]) -> list[str]:
    """The first fifth of the run is left out: buffers and caches are still filling."""
    faults, fifth = [], len(samples) // 5
    for process in samples[0]:
        sizes = [sample[process] for sample in samples]
        early, late = median(sizes[fifth : 2 * fifth]), median(sizes[-fifth:])
        print(f"The {process}'s memory went from {early / 1e6:.1f} MB to {late / 1e6:.1f} MB")
        if late - early > _MAX_GROWTH:
            faults.append(f"the {process}'s memory grew")
    return faults


if __name__ == "__main__":
    run_app(soak)
