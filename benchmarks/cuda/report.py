"""The targets, and a run as tables and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from rich.table import Table
from rich.text import Text

from benchmarks.cuda import cli
from benchmarks.cuda.results import Result
from benchmarks.cuda.setups import TINY, Load, Setup


@dataclass(frozen=True)
class Verdict:
    subject: str
    ratio: float | None
    """The ratio of the medians, or None if either side was not measured."""
    least_ratio: float

    @property
    def outcome(self) -> str:
        if self.ratio is None:
            return "not measured"
        return "met" if self.ratio >= self.least_ratio else "missed"


@dataclass(frozen=True)
class Run:
    device: str
    setup: Setup
    ours: Result
    exllamav2: Result
    dense: Result

    @property
    def results(self) -> Sequence[Result]:
        return self.ours, self.exllamav2, self.dense

    def verdicts(self) -> list[Verdict]:
        return [
            self._verdict(Load.ONE_STREAM, self.exllamav2, least_ratio=1.0),
            self._verdict(Load.STREAMS, self.exllamav2, least_ratio=1.5),
            self._verdict(Load.PREFILL, self.dense, least_ratio=0.85),
        ]

    def _verdict(self, load: Load, baseline: Result, least_ratio: float) -> Verdict:
        rates, baseline_rates = self.ours.rates.get(load), baseline.rates.get(load)
        ratio = median(rates) / median(baseline_rates) if rates and baseline_rates else None
        return Verdict(f"{self.setup.label(load)} against {baseline.engine}", ratio, least_ratio)


def show(run: Run) -> None:
    console = cli.console()
    console.print(f"{run.setup.name} on {run.device}")
    for result in run.results:
        for note in result.notes:
            console.print(f"{result.engine}: {note}", soft_wrap=True)
    console.print(_speeds(run))
    console.print(_targets(run))
    if run.setup == TINY:
        console.print(cli.TINY_WARNING, style="bold")


def write_json(run: Run, path: Path) -> None:
    targets = [asdict(verdict) | {"outcome": verdict.outcome} for verdict in run.verdicts()]
    warning = {"warning": cli.TINY_WARNING} if run.setup == TINY else {}
    summary = [
        _summary(run, load, verdict) for load, verdict in zip(Load, run.verdicts(), strict=True)
    ]
    cli.save(path, warning | asdict(run) | {"targets": targets}, summary)


def _summary(run: Run, load: Load, verdict: Verdict) -> str:
    rates = run.ours.rates.get(load)
    speed = f"{median(rates):.0f} tokens/s" if rates else "no figure"
    ratio = "" if verdict.ratio is None else f"{verdict.ratio:.2f}x, "
    return f"{verdict.subject}: {ratio}{verdict.outcome} (ours: {speed})"


def _speeds(run: Run) -> Table:
    def cell(rates: list[float] | None) -> str:
        return f"{median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})" if rates else "-"

    table = cli.table("Tokens/s", *(result.engine for result in run.results))
    for load in Load:
        table.add_row(run.setup.label(load), *(cell(r.rates.get(load)) for r in run.results))
    return table


def _targets(run: Run) -> Table:
    table = cli.table("Subject", "Measured", "Target", "Result")
    for verdict in run.verdicts():
        measured = "-" if verdict.ratio is None else f"{verdict.ratio:.2f}x"
        outcome = Text(verdict.outcome, "green" if verdict.outcome == "met" else "bold red")
        table.add_row(verdict.subject, measured, f">= {verdict.least_ratio:g}x", outcome)
    return table
