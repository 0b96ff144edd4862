"""The results as Markdown tables and as a chart."""

from collections.abc import Iterable, Mapping

from matplotlib.figure import Figure

from benchmarks.quantizer.rows import BASELINE, LLAMA_CPP_ROWS, RECIPES, Row, Size, series
from benchmarks.quantizer.scores import Result
from benchmarks.quantizer.texts import Kind

Results = Mapping[Row, Result]

# A format has one colour. Its marker is hollow when it is calibrated on the file.
_STYLES = {
    Row.IQ4_NL: ("black", "X"),
    Row.IQ4_XS: ("dimgray", "P"),
    Row.Q4_K_M: ("darkgray", "D"),
    Row.EXL2: ("#0072b2", "o"),
    Row.GPTQ: ("#e69f00", "s"),
    Row.AWQ: ("#009e73", "^"),
    Row.COMPRESSED_TENSORS: ("#cc79a7", "<"),
    Row.GPTQ_RTN: ("#d55e00", "v"),
}
_PANEL_INCHES = (2.6, 3.0)


def markdown(size: Size, results: Results) -> str:
    parts = [f"### {size.model_name}", _divergences(results), _notes(results)]
    if ratios := _file_ratios(results):
        parts += ["KL with `--calibration`, as a multiple of that with the default text:", ratios]
    return "\n\n".join(parts) + "\n"


def _divergences(results: Results) -> str:
    lines = []
    for row, result in results.items():
        cells = [series(row), f"{result.bits_per_weight:.2f}"]
        for kind in Kind:
            has_share = BASELINE in results and row is not BASELINE
            share = f" ({_ratio(result, results[BASELINE], kind)})" if has_share else ""
            cells.append(f"{result.comparisons[kind].divergence:.4f}{share}")
        if cost := result.cost:
            mark = "†" if RECIPES[row].measured else ""
            cells += [f"{cost.seconds:.0f}{mark}", f"{cost.peak_memory / 1e9:.1f}"]
        lines.append(cells if cost else [*cells, "", ""])
    return _table(["", "Bits", *Kind, "Seconds", "Peak GB"], lines)


def _notes(results: Results) -> str:
    notes = ["Each figure is a mean KL divergence in nats."]
    if BASELINE in results:
        notes.append(f"Its share of {BASELINE.upper()}'s is in brackets.")
    errors = [
        each.standard_error / each.divergence
        for result in results.values()
        for each in result.comparisons.values()
        if each.standard_error
    ]
    if errors:
        notes.append(f"Standard errors across windows are {min(errors):.0%} to {max(errors):.0%}.")
    if any(row in RECIPES and RECIPES[row].measured for row in results):
        notes.append("† Reuses the measurement of EXL2 at 4.5 bits.")
    # llama.cpp mixes types, and replaces one whose blocks of 256 do not divide a matrix's inputs.
    for row in LLAMA_CPP_ROWS:
        if row in results and list(types := results[row].ggml_types) != [row.upper()]:
            shares = ", ".join(f"{share:.0%} {name}" for name, share in types.items())
            notes.append(f"{row.upper()}'s weights are {shares}.")
    return "\n".join(notes)


def _file_ratios(results: Results) -> str | None:
    lines = [
        [series(default), *(_ratio(results[row], results[default], kind) for kind in Kind)]
        for row, recipe in RECIPES.items()
        if row in results and (default := recipe.default) and default in results
    ]
    return _table(["", *Kind], lines) if lines else None


def _ratio(result: Result, other: Result, kind: Kind) -> str:
    return f"{result.comparisons[kind].divergence / other.comparisons[kind].divergence:.2f}"


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def chart(by_size: Mapping[Size, Results]) -> Figure:
    """KL against bits, with a row of panels for each model and a column for each kind of text."""
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * len(Kind), height * len(by_size) + 0.8), layout="constrained")
    grid = figure.subplots(len(by_size), len(Kind), sharex=True, sharey="row", squeeze=False)
    legend = {}
    for panels, (size, results) in zip(grid, by_size.items(), strict=True):
        for axes, kind in zip(panels, Kind, strict=True):
            for name, row in {series(row): row for row in results}.items():
                points = sorted(
                    (result.bits_per_weight, result.comparisons[kind].divergence)
                    for other, result in results.items()
                    if series(other) == name
                )
                (line,) = axes.semilogy(*zip(*points, strict=True), **_style(row))
                legend[name.replace("`", "")] = line
            axes.set_title(f"{size.upper()}: {kind}")
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel("Mean KL divergence, in nats")
    for axes in grid[-1]:
        axes.set_xlabel("Bits per weight")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _style(row: Row) -> dict[str, str]:
    recipe = RECIPES.get(row)
    colour, marker = _STYLES[(recipe and (recipe.default or recipe.measured)) or row]
    fill = "none" if recipe and recipe.default else "full"
    return {"color": colour, "marker": marker, "fillstyle": fill}
