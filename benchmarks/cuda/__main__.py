"""`python -m benchmarks.cuda`. The engines run one after another, each with the GPU to itself."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.commands import BenchmarkError, progress, run_app
from benchmarks.cuda import checkpoints, exllama, report, shardline
from benchmarks.cuda.results import Result
from benchmarks.cuda.setups import QWEN2_7B, TINY


def compare(
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Test the harness on a toy model. It needs no GPU.")
    ] = False,
    rounds: Annotated[int, typer.Option("--rounds", "-r", min=1, help="Of each load.")] = 3,
    launcher_flags: Annotated[str, typer.Option(help="More flags for our EXL2 server.")] = "",
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Save every figure.")] = None,
) -> None:
    """Compare Shardline on a GPU with exllamav2 and with dense float16, at Qwen2-7B's shape."""
    if json and not json.parent.is_dir():
        raise typer.BadParameter("name a file in a directory that exists", param_hint="--json")
    setup, device = TINY if tiny else QWEN2_7B, _choose_device(tiny)

    def ours(engine: str) -> Result:
        flags = shlex.split(launcher_flags)
        return shardline.measure(engine, checkpoints.exl2(setup), setup, rounds, flags)

    def theirs(engine: str) -> Result:
        return exllama.measure(engine, checkpoints.exl2(setup), setup, rounds)

    def dense(engine: str) -> Result:
        flags = ["--dtype", "float16"]
        return shardline.measure(engine, checkpoints.dense(setup), setup, rounds, flags)

    run = report.Run(
        device,
        setup,
        ours=_attempt("Shardline", ours),
        exllamav2=_attempt("exllamav2", theirs),
        dense=_attempt("dense fp16", dense),
    )
    report.show(run)
    if json:
        report.write_json(run, json)
    if failed := [result.engine for result in run.results if result.failed]:
        raise BenchmarkError(f"{' and '.join(failed)} failed; the cause is above the tables")


def _choose_device(tiny: bool) -> str:
    """Returns its name. The servers inherit the choice."""
    if torch.cuda.is_available():
        if os.environ.get("TRITON_INTERPRET") == "1":
            raise BenchmarkError("TRITON_INTERPRET=1 would keep the kernels off the GPU; unset it")
        return torch.cuda.get_device_name()
    if not tiny:
        raise BenchmarkError(
            "torch finds no NVIDIA GPU, so there is nothing to measure; --tiny tests the harness "
            "without one"
        )
    os.environ["TRITON_INTERPRET"] = "1"
    return "Triton's interpreter, without a GPU"


def _attempt(engine: str, measure: Callable[[str], Result]) -> Result:
    """One engine's failure, such as a card too small for dense weights, keeps the other figures."""
    progress.print(f"Measuring {engine}")
    try:
        return measure(engine)
    except BenchmarkError as error:
        return Result(engine, notes=[f"failed: {error}"], failed=True)


if __name__ == "__main__":
    run_app(compare)
