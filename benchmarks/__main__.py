"""`python -m benchmarks`. Modules that need torch or matplotlib are imported on demand."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import host, peer, report, targets
from benchmarks.commands import progress, run_app, writable
from benchmarks.compare import compare_servers
from benchmarks.embeddings import measure_embeddings
from benchmarks.features import measure_features
from benchmarks.models import Format, Model, Peer
from benchmarks.parts import Options, Part, measure_parts, plan_parts
from benchmarks.plan import plan_accuracy, plan_runs
from benchmarks.results import Results
from benchmarks.shards import ShardCheck, measure_72b_sharding, measure_speed
from benchmarks.workloads import WorkloadName
from text_generation_server._kernels import usable_cores
from text_generation_server.backends.cpu.threads import useful_threads
from text_generation_server.distributed.numa import allowed_processors


def parse_rounds(values: list[str]) -> dict[str, int]:
    """A count with the name of a workload or a part overrides one without."""
    names = [*WorkloadName, "embeddings", *(part for part in Part if part is not Part.KV_KL)]
    for_all: dict[str, int] = {}
    named = {}
    for value in values:
        match = re.fullmatch(rf"(?:({'|'.join(names)})=)?([1-9]\d*)", value)
        if match is None:
            raise typer.BadParameter(f"--rounds takes a count, as in 3 or clients=1, not {value!r}")
        if match[1]:
            named[match[1]] = int(match[2])
        else:
            for_all = dict.fromkeys(names, int(match[2]))
    return for_all | named


def compare(
    models: Annotated[list[Model] | None, typer.Option("--model", "-m", help="Repeatable.")] = None,
    formats: Annotated[
        list[Format] | None, typer.Option("--format", "-f", help="Repeatable.")
    ] = None,
    workloads: Annotated[
        list[WorkloadName] | None, typer.Option("--workload", "-w", help="Repeatable.")
    ] = None,
    peers: Annotated[list[Peer] | None, typer.Option("--peer", help="Repeatable.")] = None,
    speed: Annotated[bool, typer.Option("--speed", help="Time the usual workloads.")] = False,
    kl: Annotated[bool, typer.Option("--kl", help="Measure accuracy.")] = False,
    features: Annotated[
        bool,
        typer.Option("--features", help="Time sampling, grammars, speculation and overtaking."),
    ] = False,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Time embeddings beside sentence-transformers.")
    ] = False,
    shards: Annotated[
        list[ShardCheck] | None, typer.Option(help="Compare two shards with one. Repeatable.")
    ] = None,
    parts: Annotated[
        list[Part] | None,
        typer.Option("--part", "-p", help="Drafts, starts or long contexts. Repeatable."),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(min=64, max=8000, help="Tokens of a long context: 6000, or 2048 for kv-kl."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The text to measure accuracy on."),
    ] = None,
    rounds: Annotated[
        list[str] | None,
        typer.Option(
            "--rounds", "-r", help="N or NAME=N, repeatable. By default 5 of decode, else 3."
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Of each server. By default as Shardline chooses.")
    ] = None,
    peer_flags: Annotated[str, typer.Option(help="More flags for llama-server.")] = "",
    json: Annotated[Path | None, typer.Option(callback=writable, help="Save the results.")] = None,
    svg: Annotated[Path | None, typer.Option(callback=writable, help="Save a chart.")] = None,
) -> None:
    """Compare Shardline with its peers. With no selection, measure all that has a target."""
    everything = not (workloads or speed or kl or features or embeddings or shards or parts)
    wants_speed = everything or speed or bool(workloads)
    has_small, has_large = (model in (models or Model) for model in (Model.SMALL, Model.LARGE))
    accuracy = plan_accuracy(models or [], formats or []) if kl or everything else []
    parts = [*Part] if everything and has_large and not formats else parts or []
    subjects = plan_parts([] if everything else models or [], formats or []) if parts else []
    if kl and not accuracy:
        raise typer.BadParameter(
            f"--kl needs {Model.SMALL} in a 4-bit or GGUF format, or {Model.LARGE} in a "
            "GGUF format; select them too"
        )
    if text and not (accuracy or Part.KV_KL in parts):
        raise typer.BadParameter("--text is for measuring accuracy; add --kl or --part kv-kl")
    if not wants_speed and (svg or peers or peer_flags):
        raise typer.BadParameter("--svg, --peer and --peer-flags are for speed; add --speed")
    if rounds and not (wants_speed or parts or embeddings):
        raise typer.BadParameter("--rounds is for --speed, --part and --embeddings; add one")
    if context and not {Part.RESUME, Part.KV_SPEED, Part.KV_KL}.intersection(parts):
        raise typer.BadParameter("--context is for --part resume, kv-speed and kv-kl; add one")
    counts = parse_rounds(rounds or [])
    selection = models or [], formats or [], workloads or []
    plan = plan_runs(*selection, counts, peers or []) if wants_speed else {}
    options = Options(counts, context, text)

    peer_name = f"llama.cpp of {peer.PACKAGE} {peer.VERSION} {peer_flags}".strip()
    # With any other number than its own default, a server would not pin its threads.
    threads = threads or min(useful_threads(allowed_processors()), usable_cores())
    results = Results(host.cpu_model(), threads, peer_name)
    with _reporting(results, json):
        if accuracy:
            _measure_accuracy(results, accuracy, text)
        if features or (everything and has_small):
            results.contrasts += measure_features(results.threads)
        if embeddings or (everything and not (models or formats)):
            results.embeddings = measure_embeddings(results.threads, counts.get("embeddings", 3))
        if everything and has_large:
            shards = [ShardCheck.LARGE, *([ShardCheck.SPEED] if results.threads > 1 else [])]
        if ShardCheck.LARGE in (shards or []):
            results.split = measure_72b_sharding()
        if ShardCheck.SPEED in (shards or []):
            results.shard_speeds = measure_speed(results.threads)
        for config, runs in plan.items():
            compare_servers(results, config, runs, shlex.split(peer_flags))
            if json:  # Even a run that is killed keeps the comparisons that it has finished.
                report.write_json(results, targets.check_targets(results), json)
        for model, format_ in subjects:
            measure_parts(results, model, format_, parts, options)
    if svg:
        from benchmarks import chart

        chart.write_svg(results, svg)


@contextmanager
def _reporting(results: Results, json: Path | None) -> Iterator[None]:
    """Reports at the end, even of a run that failed or was interrupted after some results."""
    try:
        yield
    finally:
        verdicts = targets.check_targets(results)
        if verdicts or results.comparisons or results.contrasts:
            report.show(results, verdicts)
            if json:
                report.write_json(results, verdicts, json)


def _measure_accuracy(
    results: Results, plan: list[tuple[Model, Format]], text: Path | None
) -> None:
    from benchmarks import accuracy

    windows = accuracy.load_windows(text)
    for model, format_ in plan:
        divergence = accuracy.kl_divergence(model, format_, windows, results.threads)
        progress.print(f"The KL divergence of {model}-{format_} is {divergence.nats:.4f}")
        results.kl_divergences.append(divergence)


if __name__ == "__main__":
    run_app(compare)
