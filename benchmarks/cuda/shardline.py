"""Our own server, over HTTP."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks import servers
from benchmarks.commands import BenchmarkError, progress
from benchmarks.cuda.results import Result, measure_rounds
from benchmarks.cuda.setups import Load, Setup
from benchmarks.workloads import Workload


def serve(
    checkpoint: Path, setup: Setup, flags: Sequence[str]
) -> AbstractContextManager[servers.Server]:
    slots = ["--max-batch-size", str(setup.capacity.sequences)]
    return servers.shardline(checkpoint, setup.capacity, ["--num-shard", "1", *slots, *flags])


def measure(
    engine: str, checkpoint: Path, setup: Setup, rounds: int, flags: Sequence[str]
) -> Result:
    with serve(checkpoint, setup, flags) as server:
        progress.print(f"  ready in {server.ready_seconds:.0f} s")

        def rate(workload: Workload) -> float:
            (only_rate,) = workload.measure(server.url).values()
            return only_rate

        try:
            rates = measure_rounds(setup, Load, rounds, rate)
        except BenchmarkError as error:
            raise BenchmarkError(f"{error}\nThe server's log:\n{server.log_tail()}") from None
        # A kernel that was replaced at warm-up would explain a slow figure.
        warnings = [line for line in server.log.read_text().splitlines() if " WARN " in line]
        return Result(engine, rates, [servers.shardline_kernels(server), *warnings])
