"""What one engine measured."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from benchmarks.commands import progress
from benchmarks.cuda.setups import Load, Setup
from benchmarks.workloads import Workload


@dataclass
class Result:
    engine: str
    rates: dict[Load, list[float]] = field(default_factory=dict)
    """Tokens a second in each round."""
    notes: list[str] = field(default_factory=list)
    """How the engine ran, and why any load is missing."""
    failed: bool = False


def measure_rounds(
    setup: Setup, loads: Iterable[Load], rounds: int, measure: Callable[[Workload], float]
) -> dict[Load, list[float]]:
    rates = {}
    for load in loads:
        workload = setup.workload(load)
        measure(workload)  # A warm-up run raises the GPU's clocks and lets the engine autotune.
        rates[load] = [measure(workload) for _ in range(rounds)]
        progress.print(f"  {setup.label(load)}: {', '.join(f'{r:.1f}' for r in rates[load])}")
    return rates
