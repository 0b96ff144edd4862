"""Writes the results as tables and as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from benchmarks.results import Results
from benchmarks.targets import Verdict
from benchmarks.workloads import Metric

_PIPED_WIDTH = 120


def show(results: Results, verdicts: Sequence[Verdict]) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(f"{results.cpu}, {results.threads} threads")
    if results.comparisons:
        console.print(f"Shardline: {results.kernels}")
        console.print(f"{results.peer}: {results.peer_kernels}", soft_wrap=True)
    for table in (_speeds(results), *_traffic(results), _verdicts(verdicts)):
        if table.rows:
            console.print(table)
    console.print(f"{sum(verdict.met for verdict in verdicts)} of {len(verdicts)} targets met")


def write_json(results: Results, verdicts: Sequence[Verdict], path: Path) -> None:
    document = asdict(results)
    for entry, comparison in zip(document["comparisons"], results.comparisons, strict=True):
        entry["ratio"] = comparison.ratio
    document["targets"] = [asdict(verdict) for verdict in verdicts]
    path.write_text(json.dumps(document, indent=2) + "\n")


def _speeds(results: Results) -> Table:
    table = _table(["Model", "Workload", "Format"], ["Tokens/s", "llama.cpp", "Ratio", "Spread"])
    for row in results.comparisons:
        rates = (f"{median(rates):.1f}" for rates in (row.rates, row.peer_rates))
        spread = f"{min(row.ratios):.2f}-{max(row.ratios):.2f}"
        table.add_row(row.model, row.figure, row.format, *rates, f"{row.ratio:.2f}x", spread)
    return table


def _traffic(results: Results) -> Iterator[Table]:
    for model, traffic in results.traffic.items():
        bandwidth = f"Share of {traffic.read_bandwidth / 1e9:.1f} GB/s"
        table = _table([f"Decode, {model}"], ["Weights per token", bandwidth])
        decodes = [c for c in results.comparisons if (c.model, c.figure) == (model, Metric.DECODE)]
        rows = [
            (str(c.format), traffic.bytes_per_token[c.format], traffic.share(c)) for c in decodes
        ]
        rows.append(("llama.cpp", traffic.peer_bytes_per_token, traffic.peer_share(decodes[0])))
        for name, size, share in rows:
            table.add_row(name, f"{size / 1e6:.1f} MB", f"{share:.0%}")
        yield table


def _verdicts(verdicts: Sequence[Verdict]) -> Table:
    table = _table(["Subject"], ["Measured", "Target", "Result"])
    for verdict in verdicts:
        result = Text("met", "green") if verdict.met else Text("missed", "bold red")
        table.add_row(verdict.subject, verdict.measured, verdict.target, result)
    return table


def _table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    """The table is in Markdown's syntax, ready for the docs."""
    return Table(*labels, *(Column(name, justify="right") for name in figures), box=box.MARKDOWN)
