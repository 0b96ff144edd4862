"""The ratios as an SVG bar chart. `python -m benchmarks.chart` draws it from saved runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Annotated

import matplotlib
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from benchmarks.commands import BenchmarkError, run_app, writable
from benchmarks.models import FOUR_BIT_FORMATS, GGUF_FORMATS, LLAMA_CPP_Q4_0, OPENVINO, Format
from benchmarks.report import read_comparisons
from benchmarks.results import Comparison, Results

_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#d55e00"]
_GROUP_WIDTH = 0.84
_ROW_INCHES = (10, 3.8)


def redraw(
    runs: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="From --json.")],
    svg: Annotated[Path, typer.Option(callback=writable, help="The chart to write.")],
) -> None:
    """Draw saved runs of one machine. Where two have the same bar, the later one is drawn."""
    saved = [read_comparisons(path) for path in runs]
    if len({(run.cpu, run.threads) for run in saved}) > 1:
        raise BenchmarkError("These runs differ in processor or threads; give each its own chart")
    bars = {(c.model, c.format, c.figure, c.baseline): c for run in saved for c in run.comparisons}
    if not bars:
        raise BenchmarkError("These runs timed no workload; save one with --speed")
    write_svg(replace(saved[0], comparisons=list(bars.values())), svg)


def write_svg(results: Results, path: Path) -> None:
    """The same file on both servers is the top row, and each row has a panel for each model."""
    rows = _rows(results.comparisons)
    width, height = _ROW_INCHES
    chart = Figure(figsize=(width, height * len(rows)), layout="constrained")
    parts = chart.subfigures(len(rows), squeeze=False)[:, 0]
    for part, (label, row) in zip(parts, rows.items(), strict=True):
        _draw_row(part, label, row)
    chart.suptitle(f"{results.cpu}, {results.threads} threads: median and range of the rounds")
    save(chart, path)


def save(chart: Figure, path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        chart.savefig(path, format="svg", metadata={"Date": None})


def _rows(comparisons: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    """The bars of each row, by what they are a multiple of."""
    converted = [c for c in comparisons if c.format in FOUR_BIT_FORMATS]
    rows = {
        "llama.cpp on the same file": [c for c in comparisons if c.format in GGUF_FORMATS],
        "llama.cpp's Q4_0": [c for c in converted if c.baseline == str(LLAMA_CPP_Q4_0)],
        "OpenVINO GenAI's int4": [c for c in converted if c.baseline == str(OPENVINO)],
    }
    # The rest are not like for like with a peer, so they appear only when there is nothing else.
    if not any(rows.values()):
        for comparison in comparisons:
            rows.setdefault(comparison.baseline, []).append(comparison)
    return {baseline: row for baseline, row in rows.items() if row}


def _draw_row(part: SubFigure, baseline: str, row: Sequence[Comparison]) -> None:
    panels = {c.model: [other for other in row if other.model is c.model] for c in row}
    widths = [len({c.figure for c in panel}) for panel in panels.values()]
    colours = dict(zip(dict.fromkeys(c.format for c in row), cycle(_COLOURS)))
    grid = part.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)
    for axes, (model, panel) in zip(grid[0], panels.items(), strict=True):
        _draw(axes, panel, colours)
        axes.set_title(model.upper())
    grid[0, 0].set_ylabel(f"Times the speed of\n{baseline}")
    legend = [Patch(color=colour, label=format_.upper()) for format_, colour in colours.items()]
    part.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)


def _draw(axes: Axes, comparisons: Sequence[Comparison], colours: Mapping[Format, str]) -> None:
    figures = list(dict.fromkeys(c.figure for c in comparisons))
    formats = list(dict.fromkeys(c.format for c in comparisons))
    width = _GROUP_WIDTH / len(formats)
    for index, format_ in enumerate(formats):
        own = [c for c in comparisons if c.format is format_]
        offset = (index - (len(formats) - 1) / 2) * width
        bars = axes.bar(
            [figures.index(c.figure) + offset for c in own],
            [c.ratio for c in own],
            width,
            yerr=[[c.ratio - min(c.ratios) for c in own], [max(c.ratios) - c.ratio for c in own]],
            error_kw={"elinewidth": 0.8},
            color=colours[format_],
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.axhline(1, color="black", linestyle="--", linewidth=0.8)
    axes.set_xticks(range(len(figures)), figures)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    run_app(redraw)
