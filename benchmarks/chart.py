"""The ratios as an SVG bar chart, with a panel for each model."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.models import FOUR_BIT_FORMATS, Format
from benchmarks.results import Comparison, Results

_COLOURS = dict(zip(Format, ["#0072b2", "#e69f00", "#009e73", "#56b4e9", "#cc79a7"], strict=True))
_GROUP_WIDTH = 0.84


def write_svg(results: Results, path: Path) -> None:
    # Other widths are not like for like with Q4_0, so they appear only when there is nothing else.
    shown = [c for c in results.comparisons if c.format in FOUR_BIT_FORMATS] or results.comparisons
    panels = {c.model: [other for other in shown if other.model is c.model] for c in shown}
    widths = [len({c.figure for c in panel}) for panel in panels.values()]

    chart = Figure(figsize=(10, 3.8), layout="constrained")
    grid = chart.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)
    for axes, (model, panel) in zip(grid[0], panels.items(), strict=True):
        _draw(axes, panel)
        axes.set_title(model.upper())
    grid[0, 0].set_ylabel("Times the speed of llama.cpp's Q4_0")
    chart.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    chart.suptitle(f"{results.cpu}, {results.threads} threads: median and range of the rounds")
    save(chart, path)


def save(chart: Figure, path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        chart.savefig(path, format="svg", metadata={"Date": None})


def _draw(axes: Axes, comparisons: Sequence[Comparison]) -> None:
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
            color=_COLOURS[format_],
            label=format_.upper(),
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.axhline(1, color="black", linestyle="--", linewidth=0.8)
    axes.set_xticks(range(len(figures)), figures)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
