"""Writes the results as tables and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from benchmarks.commands import BenchmarkError
from benchmarks.models import Format, Model
from benchmarks.results import Comparison, Results
from benchmarks.targets import Verdict
from benchmarks.workloads import Metric

_PIPED_WIDTH = 220


def show(results: Results, verdicts: Sequence[Verdict]) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(f"{results.cpu}, {results.threads} threads")
    if results.comparisons:
        console.print(f"Shardline: {results.kernels}")
    if results.peer_kernels:
        console.print(f"{results.peer}: {results.peer_kernels}", soft_wrap=True)
    if results.openvino:
        console.print(f"OpenVINO GenAI {results.openvino}")
    own = _utilizations(results), _contrasts(results)
    memory = _weight_memory(results), _server_memory(results)
    for table in (_speeds(results), *own, *memory, _verdicts(verdicts)):
        if table.rows:
            console.print(table)
    console.print(f"{sum(verdict.met for verdict in verdicts)} of {len(verdicts)} targets met")


def write_json(results: Results, verdicts: Sequence[Verdict], path: Path) -> None:
    document = asdict(results)
    for entry, comparison in zip(document["comparisons"], results.comparisons, strict=True):
        entry.update(ratio=comparison.ratio)
    for entry, contrast in zip(document["contrasts"], results.contrasts, strict=True):
        entry.update(ratio=contrast.ratio)
    for entry, utilization in zip(document["utilizations"], results.utilizations, strict=True):
        entry.update(share=utilization.share)
    for entry, usage in zip(document["same_file_memory"], results.same_file_memory, strict=True):
        entry.update(weights_resident=usage.weights_resident, weights_peak=usage.weights_peak)
    document["targets"] = [asdict(verdict) for verdict in verdicts]
    path.write_text(json.dumps(document, indent=2) + "\n")


def read_comparisons(path: Path) -> Results:
    """The machine and the speeds of a file that `write_json` wrote."""
    try:
        document = json.loads(path.read_text())
        comparisons = [
            Comparison(
                Model(c["model"]),
                Format(c["format"]),
                Metric(c["figure"]),
                c["baseline"],
                c["rates"],
                c["peer_rates"],
            )
            for c in document["comparisons"]
        ]
        machine = document["cpu"], document["threads"], document["peer"]
    except (KeyError, TypeError, ValueError) as error:
        raise BenchmarkError(f"{path} is not a file that --json saved ({error!r})") from None
    return Results(*machine, comparisons=comparisons)


def _speeds(results: Results) -> Table:
    labels = ["Model", "Workload", "Format", "Baseline"]
    table = _table(labels, ["Tokens/s", "Baseline's", "Ratio", "Spread"])
    for row in results.comparisons:
        names = row.model, row.figure, row.format, row.baseline
        rates = (f"{median(rates):.1f}" for rates in (row.rates, row.peer_rates))
        spread = f"{min(row.ratios):.2f}-{max(row.ratios):.2f}"
        table.add_row(*names, *rates, f"{row.ratio:.2f}x", spread)
    return table


def _utilizations(results: Results) -> Table:
    figures = ["Per token", "Reached", "Ceiling", "Its range", "Share"]
    table = _table(["Model", "Workload", "Format"], figures)
    for row in results.utilizations:
        unit = "B" if row.figure is Metric.DECODE else "MAC"
        rates = (f"{r / 1e9:.1f} G{unit}/s" for r in (row.work_per_second, median(row.ceilings)))
        spread = f"{min(row.ceilings) / 1e9:.1f}-{max(row.ceilings) / 1e9:.1f}"
        work = f"{row.work_per_token / 1e9:.3f} G{unit}"
        table.add_row(row.model, row.figure, row.format, work, *rates, spread, f"{row.share:.0%}")
    return table


def _contrasts(results: Results) -> Table:
    table = _table(["Model", "Feature", "Note"], ["Measured", "Against", "Ratio", "Spread"])
    for row in results.contrasts:
        medians = median(row.values), median(row.baseline_values)
        values = (f"{value:,.{2 if value < 1000 else 0}f} {row.unit}" for value in medians)
        ratios = f"{row.ratio:.2f}x", f"{min(row.ratios):.2f}-{max(row.ratios):.2f}"
        table.add_row(f"{row.model} {row.format}", row.feature, row.note, *values, *ratios)
    return table


def _weight_memory(results: Results) -> Table:
    table = _table(["Weights in memory"], ["File", "Resident", "Peak"])
    for row in results.same_file_memory:
        sizes = (row.weights_resident, row.weights_peak)
        cells = (f"{_megabytes(size)}, {size / row.file:.2f}x" for size in sizes)
        table.add_row(f"{row.model} {row.format}", _megabytes(row.file), *cells)
    return table


def _server_memory(results: Results) -> Table:
    figures = ["Peak", "KV cache in use", "Without weights", "llama.cpp's peak", "Its KV cache"]
    table = _table(["Whole server"], figures)
    for row in results.same_file_memory:
        sizes = (row.peak, row.kv_in_use, row.weightless, row.peer_peak, row.peer_kv)
        table.add_row(f"{row.model} {row.format}", *map(_megabytes, sizes))
    return table


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.0f} MB"


def _verdicts(verdicts: Sequence[Verdict]) -> Table:
    table = _table(["Subject"], ["Measured", "Floor", "Goal", "Result"])
    for verdict in verdicts:
        met = Text("goal met" if verdict.goal_met else "met", "green")
        result = met if verdict.met else Text("missed", "bold red")
        table.add_row(verdict.subject, verdict.measured, verdict.target, verdict.goal, result)
    return table


def _table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    """The table is in Markdown's syntax, ready for the docs."""
    return Table(*labels, *(Column(name, justify="right") for name in figures), box=box.MARKDOWN)
