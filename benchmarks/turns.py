"""Servers are timed in turns, so that drift in the machine's speed affects them equally."""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from benchmarks.commands import BenchmarkError, progress
from benchmarks.servers import Server

# Together the idle servers may use this share of one core, plus the CPU clock's resolution.
_IDLE_SHARE = 0.02
_IDLE_SLACK_SECONDS = 0.05
_SETTLING_SECONDS = 120


def wait_until_idle(server: Server) -> None:
    """A server writes its caches in the background, which must not go on into a timed run."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while time.monotonic() < deadline:
        before = server.cpu_seconds()
        os.sync()
        time.sleep(0.5)
        if server.cpu_seconds() - before < _IDLE_SLACK_SECONDS / 2:
            return
    raise BenchmarkError(f"{server.name} stays busy without requests:\n{server.log_tail()}")


def in_turns(servers: Sequence[Server], rounds: int) -> Iterator[tuple[int, Server]]:
    """Yields each round's number with each server, in an order that rotates."""
    for number in range(rounds):
        first = number % len(servers)
        for server in (*servers[first:], *servers[:first]):
            yield number, server


@contextmanager
def alone(server: Server, all_servers: Collection[Server], label: str) -> Iterator[list[str]]:
    """Fails if a waiting server takes processor time from the one that is being timed.

    The figures that are added to the list are printed, with the cores that the server kept busy.
    """
    before = {each: each.cpu_seconds() for each in all_servers}
    started = time.monotonic()
    figures: list[str] = []
    try:
        yield figures
    except BenchmarkError as error:
        raise BenchmarkError(f"{error}\nThe log of {server.name}:\n{server.log_tail()}") from None
    elapsed = time.monotonic() - started
    used = {each: each.cpu_seconds() - seconds for each, seconds in before.items()}
    cores = used.pop(server) / elapsed
    progress.print(f"  {label}, {server.name}: {', '.join(figures)}, on {cores:.2f} cores")
    if sum(used.values()) > _IDLE_SHARE * elapsed + _IDLE_SLACK_SECONDS:
        usage = ", ".join(f"{each.name} {seconds:.2f} s" for each, seconds in used.items())
        raise BenchmarkError(
            f"Idle servers used the processor ({usage}) in the {elapsed:.1f} s that "
            f"{server.name} was timed; their threads must sleep, so unset OMP_WAIT_POLICY if set"
        )
