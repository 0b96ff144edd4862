"""`python -m benchmarks`. Modules that need torch or matplotlib are imported on demand."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import host, peer, report, targets
from benchmarks.commands import progress, run_app
from benchmarks.compare import compare_servers
from benchmarks.features import measure_features
from benchmarks.models import FOUR_BIT_FORMATS, Format, Model
from benchmarks.plan import plan_runs
from benchmarks.results import Results
from benchmarks.shards import ShardCheck, measure_72b_sharding, measure_speed
from benchmarks.workloads import WorkloadName
from text_generation_server._kernels import usable_cores


def _writable(path: Path | None) -> Path | None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise typer.BadParameter("name a file in a directory that exists")
    return path


def compare(
    models: Annotated[list[Model] | None, typer.Option("--model", "-m", help="Repeatable.")] = None,
    formats: Annotated[
        list[Format] | None, typer.Option("--format", "-f", help="Repeatable.")
    ] = None,
    workloads: Annotated[
        list[WorkloadName] | None, typer.Option("--workload", "-w", help="Repeatable.")
    ] = None,
    kl: Annotated[bool, typer.Option("--kl", help="Measure accuracy.")] = False,
    features: Annotated[
        bool,
        typer.Option("--features", help="Time sampling, grammars, speculation and overtaking."),
    ] = False,
    shards: Annotated[
        list[ShardCheck] | None, typer.Option(help="Compare two shards with one. Repeatable.")
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The text to measure accuracy on."),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option("--rounds", "-r", min=1, help="By default 5 of decode, else 3.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Of both servers. By default one per usable core.")
    ] = None,
    peer_flags: Annotated[str, typer.Option(help="More flags for llama-server.")] = "",
    json: Annotated[Path | None, typer.Option(callback=_writable, help="Save the results.")] = None,
    svg: Annotated[Path | None, typer.Option(callback=_writable, help="Save a chart.")] = None,
) -> None:
    """Compare Shardline with llama.cpp. With no selection, measure all that has a target."""
    everything = not (workloads or kl or features or shards)
    wants_speed = everything or bool(workloads)
    has_small = Model.SMALL in (models or Model)
    wants_accuracy = kl or (everything and has_small)
    four_bit = [format_ for format_ in FOUR_BIT_FORMATS if format_ in (formats or Format)]
    if kl and not (four_bit and has_small):
        raise typer.BadParameter(f"--kl needs {Model.SMALL} in a 4-bit format; select them too")
    if text and not (wants_accuracy and four_bit):
        raise typer.BadParameter("--text is for measuring accuracy; add --kl")
    if not wants_speed and (svg or rounds or peer_flags):
        raise typer.BadParameter("--svg, --rounds and --peer-flags are for speed; add --workload")

    peer_name = f"llama.cpp of {peer.PACKAGE} {peer.VERSION} {peer_flags}".strip()
    results = Results(host.cpu_model(), threads or usable_cores(), peer_name)
    if wants_accuracy:
        _measure_accuracy(results, four_bit, text)
    if features or (everything and has_small):
        results.contrasts += measure_features(results.threads)
    if everything and Model.LARGE in (models or Model):
        shards = [ShardCheck.LARGE, *([ShardCheck.SPEED] if results.threads > 1 else [])]
    if ShardCheck.LARGE in (shards or []):
        results.split = measure_72b_sharding()
    if ShardCheck.SPEED in (shards or []):
        results.shard_speeds = measure_speed(results.threads)
    if wants_speed:
        plan = plan_runs(models or [], formats or [], workloads or [], rounds)
        for (model, capacity), runs in plan.items():
            compare_servers(results, model, capacity, runs, shlex.split(peer_flags))

    verdicts = targets.check_targets(results)
    report.show(results, verdicts)
    if json:
        report.write_json(results, verdicts, json)
    if svg:
        from benchmarks import chart

        chart.write_svg(results, svg)


def _measure_accuracy(results: Results, formats: list[Format], text: Path | None) -> None:
    from benchmarks import accuracy

    windows = accuracy.load_windows(text)
    for format_ in formats:
        progress.print(f"Measuring the accuracy of {Model.SMALL}-{format_}")
        results.kl_divergences[format_] = accuracy.kl_divergence(format_, windows, results.threads)


if __name__ == "__main__":
    run_app(compare)
