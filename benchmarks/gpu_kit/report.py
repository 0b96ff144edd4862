"""A run of the kit, as one table and as JSON."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table

from benchmarks.cuda import cli
from benchmarks.gpu_kit.runner import Outcome

_EXCERPT_LINES = 8


def write_json(path: Path, facts: Mapping[str, Any], outcomes: Sequence[Outcome]) -> None:
    stages = {
        outcome.stage.name: {
            "status": outcome.status,
            "seconds": round(outcome.seconds, 1),
            "log": outcome.stage.log.name,
            "figures": outcome.figures,
        }
        for outcome in outcomes
    }
    passed = not any(outcome.is_failure for outcome in outcomes)
    summary = [f"{outcome.stage.name}: {outcome.status}" for outcome in outcomes]
    cli.save(path, {"passed": passed, **facts, "stages": stages}, summary)


def show(heading: Sequence[str], outcomes: Sequence[Outcome]) -> None:
    """The table comes last, where it is seen even if only the end of the output is kept."""
    console = cli.console()
    for log in dict.fromkeys(outcome.stage.log for outcome in outcomes if outcome.is_failure):
        if log.exists():
            console.print(f"\nThe end of {log}:", style="bold", soft_wrap=True)
            for line in log.read_text(errors="replace").splitlines()[-_EXCERPT_LINES:]:
                console.print(f"  {line}", no_wrap=True, overflow="ellipsis")

    seconds = Column("Seconds", justify="right")
    table = Table("Stage", "Result", seconds, "Summary", box=box.MARKDOWN)
    for outcome in outcomes:
        summary = "\n".join(outcome.figures.get("summary", ()))
        cells = (outcome.stage.name, outcome.status, f"{outcome.seconds:.0f}", summary)
        table.add_row(*cells, style="bold red" if outcome.is_failure else None)
    console.print("", *heading, sep="\n", soft_wrap=True)
    console.print(table)
