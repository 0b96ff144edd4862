"""Our own server, over HTTP."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import servers
from benchmarks.commands import BenchmarkError
from benchmarks.cuda.results import Result, measure_rounds
from benchmarks.cuda.setups import Load, Setup
from benchmarks.workloads import Workload


def measure(
    engine: str, checkpoint: Path, setup: Setup, rounds: int, flags: Sequence[str]
) -> Result:
    slots = ["--max-batch-size", str(setup.capacity.sequences)]
    flags = ["--backend", "cuda", "--num-shard", "1", *slots, *flags]
    with servers.shardline(checkpoint, setup.capacity, flags) as server:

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
