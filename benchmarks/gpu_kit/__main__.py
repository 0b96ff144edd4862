"""The command behind the kit's `run` script."""

import os
import shlex
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import cache
from benchmarks.commands import BenchmarkError, run_app
from benchmarks.cuda.cli import TINY_WARNING, Tiny
from benchmarks.gpu_kit import ROOT, machine, report
from benchmarks.gpu_kit.runner import Outcome, run_phases
from benchmarks.gpu_kit.stages import BUDGET_SECONDS, Name, Plan


def run_kit(
    stages: Annotated[list[Name] | None, typer.Argument(help="By default, all.")] = None,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for results.json and the logs.")
    ] = Path("results"),
    args: Annotated[
        list[str] | None,
        typer.Option(metavar="STAGE=ARGUMENTS", help="More arguments for a stage."),
    ] = None,
    seconds: Annotated[
        int, typer.Option(min=1, help="The whole run's limit. Each stage's scales with it.")
    ] = BUDGET_SECONDS,
    tiny: Tiny = False,
) -> None:
    """Test and measure Shardline on this machine's GPU."""
    started = time.monotonic()
    arguments = _arguments_by_stage(stages or list(Name), args or [])
    if not (ROOT / "COMMIT").exists():
        raise BenchmarkError("This is not an unpacked kit; `make gpu-kit` packs one")
    commit, host = (ROOT / "COMMIT").read_text().strip(), machine.probe()
    _require_device(host, arguments.keys() != {Name.CPU} and not tiny)
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache.root() / "triton"))
    os.environ["HF_HUB_OFFLINE"] = "1"

    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as scratch:
        plan = Plan(host, output.resolve(), Path(scratch), tiny, arguments)
        _clear_output(plan)
        phases = plan.phases(seconds)
        outcomes = {stage.name: Outcome(stage) for phase in phases for stage in phase}

        def save() -> None:
            facts = {"commit": commit, "machine": asdict(host), "tiny": tiny}
            elapsed = {"seconds": round(time.monotonic() - started, 1)}
            report.write_json(output / "results.json", facts | elapsed, list(outcomes.values()))

        save()
        try:
            with closing(run_phases(phases, started + seconds - time.monotonic())) as ending:
                for outcome in ending:
                    outcomes[outcome.stage.name] = outcome
                    save()
        finally:
            heading = [f"{commit} on {host}, in {time.monotonic() - started:.0f} s"]
            report.show(heading + [TINY_WARNING] * tiny, list(outcomes.values()))
    if any(outcome.is_failure for outcome in outcomes.values()):
        raise typer.Exit(1)


def _arguments_by_stage(stages: Sequence[Name], args: Sequence[str]) -> dict[Name, list[str]]:
    arguments: dict[Name, list[str]] = {name: [] for name in stages}
    for text in args:
        name, _, words = text.partition("=")
        try:
            arguments[Name(name)] += shlex.split(words)
        except (KeyError, ValueError):
            raise typer.BadParameter(
                f"{text!r} should be one of {', '.join(stages)}, then =, then a shell's words",
                param_hint="--args",
            ) from None
    return arguments


def _require_device(host: machine.Machine, needs_gpu: bool) -> None:
    """Otherwise the tests would pass in Triton's interpreter, and prove nothing about a GPU."""
    if needs_gpu and not host.gpu:
        raise BenchmarkError("torch finds no NVIDIA GPU; --tiny rehearses the kit without one")
    if host.gpu and os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise BenchmarkError("TRITON_INTERPRET would keep the kernels off the GPU; unset it")


def _clear_output(plan: Plan) -> None:
    """An earlier run's logs would be taken for this one's."""
    try:
        plan.output.mkdir(parents=True, exist_ok=True)
        for name in Name:
            plan.log(name).unlink(missing_ok=True)
    except OSError as error:
        raise BenchmarkError(f"Cannot write to {plan.output} ({error}); set --output") from None


if __name__ == "__main__":
    run_app(run_kit)
