"""The command line of `python -m benchmarks.quantizer`."""

import filecmp
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.chart import save
from benchmarks.commands import BenchmarkError, run_app, writable
from benchmarks.quantizer import report
from benchmarks.quantizer.checkpoints import Checkpoints
from benchmarks.quantizer.rows import Row, Size
from benchmarks.quantizer.scores import Scorer
from benchmarks.quantizer.texts import LENGTH, load_windows
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.text import Tokenizer


def measure(
    calibration: Annotated[
        Path,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="Plain text, for llama.cpp's importance matrix and the rows that end in -file.",
        ),
    ],
    text: Annotated[
        Path, typer.Option(exists=True, dir_okay=False, help="Plain prose to evaluate on.")
    ],
    sizes: Annotated[
        list[Size] | None,
        typer.Option("--model", case_sensitive=False, help="Repeatable. By default 135m."),
    ] = None,
    rows: Annotated[
        list[Row] | None,
        typer.Option("--row", case_sensitive=False, help="Repeatable. By default all."),
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="For each kind of text.")] = 8,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Measure nothing, and report earlier runs.")
    ] = False,
    svg: Annotated[Path | None, typer.Option(callback=writable, help="Save a chart.")] = None,
) -> None:
    """Quantize and score the chosen rows, and report them with those of earlier runs.

    A row of ours is reported only while the quantizer's source is the one that made it.
    """
    if report_only and rows:
        raise BenchmarkError("--report-only measures no row; drop it, or drop --row")
    if filecmp.cmp(calibration, text, shallow=False):
        raise BenchmarkError("--text is the calibration text; evaluate on another")
    scorers = {size: _scorer(size, calibration, text, windows) for size in sizes or [Size.SMALL]}
    by_size = {}
    for size, scorer in scorers.items():
        for row in [] if report_only else rows or Row:
            scorer.measure(row)
        by_size[size] = scorer.results()
        if not by_size[size]:
            raise BenchmarkError(
                f"No row of {size} has been measured with these files, windows and source; "
                "run without --report-only"
            )
        typer.echo(report.markdown(size, by_size[size]))
    if svg:
        save(report.chart(by_size), svg)


def _scorer(size: Size, calibration: Path, text: Path, windows: int) -> Scorer:
    checkpoints = Checkpoints(size, calibration)
    original = LayerwiseModel(Checkpoint.open(str(checkpoints.original())), LENGTH, None)
    tokenizer = Tokenizer(original.checkpoint.directory, original.vocab_size)
    return Scorer(checkpoints, load_windows(tokenizer, text, windows))


if __name__ == "__main__":
    run_app(measure)
