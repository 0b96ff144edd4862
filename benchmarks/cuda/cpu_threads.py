"""`python -m benchmarks.cuda.cpu_threads`: how the cpu backend scales with its threads.

It needs no GPU. It is here because it shares the checkpoints and loads that need no network, and
because a GPU's host has more cores than most machines.
"""

from dataclasses import asdict
from statistics import median

from benchmarks import host
from benchmarks.commands import progress, run_app
from benchmarks.cuda import checkpoints, cli, shardline
from benchmarks.cuda.results import Result
from benchmarks.cuda.setups import QWEN2_1_5B, TINY, Load, Setup
from text_generation_server._kernels import usable_cores

THREAD_COUNTS = (16, 8, 4, 2, 1)
"""The quickest come first, so that a time limit cuts off the fewest."""


def scale(
    tiny: cli.Tiny = False,
    rounds: cli.Rounds = 1,
    json: cli.JsonFile = None,
    prepare: cli.Prepare = False,
) -> None:
    """Measure the cpu backend on 1 to 16 threads, at Qwen2-1.5B's shape."""
    setup, cores = TINY if tiny else QWEN2_1_5B, usable_cores()
    checkpoint = checkpoints.exl2(setup)
    if prepare:
        return
    notes = [cli.TINY_WARNING] if tiny else []
    if cores < max(THREAD_COUNTS):
        notes.append(f"Only {cores} cores are usable, so more threads were not measured")

    results: dict[int, Result] = {}
    for threads in (count for count in THREAD_COUNTS if count <= cores):
        progress.print(f"Measuring --threads {threads}")
        flags = ["--backend", "cpu", "--threads", str(threads)]
        results = {threads: shardline.measure("cpu", checkpoint, setup, rounds, flags), **results}
        if json:
            figures = {"cpu": host.cpu_model(), "notes": notes, "setup": asdict(setup)}
            by_threads = {count: asdict(result) for count, result in results.items()}
            cli.save(json, figures | {"threads": by_threads}, _summarize(setup, results))

    table = cli.table("Tokens/s by threads", *map(str, results))
    for load in Load:
        table.add_row(setup.label(load), *_rates(load, results))
    cli.console().print(f"{setup.name} on {host.cpu_model()}", *notes, table, sep="\n")


def _summarize(setup: Setup, results: dict[int, Result]) -> list[str]:
    threads = ", ".join(map(str, results))
    return [
        f"{setup.label(load)} on {threads} threads: {', '.join(_rates(load, results))} tokens/s"
        for load in Load
    ]


def _rates(load: Load, results: dict[int, Result]) -> list[str]:
    return [f"{median(result.rates[load]):.1f}" for result in results.values()]


if __name__ == "__main__":
    run_app(scale)
