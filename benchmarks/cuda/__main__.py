"""`python -m benchmarks.cuda`. The engines run one after another, each with the GPU to itself."""

import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.commands import BenchmarkError, progress, run_app
from benchmarks.cuda import checkpoints, cli, exllama, report, shardline
from benchmarks.cuda.results import Result
from benchmarks.cuda.setups import QWEN2_7B, TINY, Setup

_BACKEND = ("--backend", "cuda")
_DENSE_FLAGS = (*_BACKEND, "--dtype", "float16")


def compare(
    tiny: cli.Tiny = False,
    rounds: cli.Rounds = 3,
    launcher_flags: Annotated[str, typer.Option(help="More flags for our EXL2 server.")] = "",
    json: cli.JsonFile = None,
    prepare: cli.Prepare = False,
) -> None:
    """Compare Shardline on a GPU with exllamav2 and with dense float16, at Qwen2-7B's shape."""
    setup, device = TINY if tiny else QWEN2_7B, cli.choose_device(tiny)
    flags = [*_BACKEND, *shlex.split(launcher_flags)]
    if prepare:
        _prepare(setup, flags)
        return

    def ours(engine: str) -> Result:
        return shardline.measure(engine, checkpoints.exl2(setup), setup, rounds, flags)

    def theirs(engine: str) -> Result:
        return exllama.measure(engine, checkpoints.exl2(setup), setup, rounds)

    def dense(engine: str) -> Result:
        return shardline.measure(engine, checkpoints.dense(setup), setup, rounds, _DENSE_FLAGS)

    engines = {"Shardline": ours, "exllamav2": theirs, "dense fp16": dense}
    results = {
        engine: Result(engine, notes=["the run ended before its turn"]) for engine in engines
    }
    for engine, measure in engines.items():
        results[engine] = _attempt(engine, measure)
        run = report.Run(device, setup, *results.values())
        if json:
            report.write_json(run, json)
    report.show(run)
    if failed := [result.engine for result in run.results if result.failed]:
        raise BenchmarkError(f"{' and '.join(failed)} failed; the cause is above the tables")


def _prepare(setup: Setup, flags: Sequence[str]) -> None:
    """Starts each server once, which leaves its kernels in Triton's cache."""

    def start(checkpoint: Path, flags: Sequence[str]) -> None:
        with shardline.serve(checkpoint, setup, flags) as server:
            progress.print(f"{checkpoint.name} was ready in {server.ready_seconds:.0f} s")

    with ThreadPoolExecutor(1) as thread:
        quantized = thread.submit(start, checkpoints.exl2(setup), flags)
        start(checkpoints.dense(setup), _DENSE_FLAGS)
        quantized.result()


def _attempt(engine: str, measure: Callable[[str], Result]) -> Result:
    """One engine's failure, such as a card too small for dense weights, keeps the other figures."""
    progress.print(f"Measuring {engine}")
    try:
        return measure(engine)
    except BenchmarkError as error:
        return Result(engine, notes=[f"failed: {error}"], failed=True)


if __name__ == "__main__":
    run_app(compare)
