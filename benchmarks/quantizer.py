"""`python -m benchmarks.quantizer`: what each format and bitrate costs SmolLM2 in accuracy."""

import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

from benchmarks.cache import cached
from benchmarks.chart import save
from benchmarks.commands import Argument, program, run, run_app
from benchmarks.models import Model, dense_checkpoint
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.quantize.evaluate import evaluate

_WINDOWS = 8
_MEASURED_BITS = 4.25
_OTHER_BITS = (3.0, 6.0)
_SECONDS = "seconds.json"


@dataclass(frozen=True)
class Point:
    series: str
    bits_per_weight: float
    divergence: float


def measure(
    calibration: Annotated[Path, typer.Option(exists=True, dir_okay=False)],
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="To evaluate on.")],
    svg: Annotated[Path | None, typer.Option(help="Save a chart.")] = None,
) -> None:
    """Quantize in each format, and print a row for each. Checkpoints are kept between runs."""
    calibrated: list[Argument] = ["--calibration", calibration.absolute()]
    typer.echo("| | Bits per weight | KL divergence | Perplexity | Top-1 agreement | Seconds |")
    points = [
        _score(name.upper(), _quantized("--format", name, *calibrated), text)
        for name in ("gptq", "awq")
    ]
    measured = _quantized(*_exl2(_MEASURED_BITS), *calibrated)
    points.append(_score("EXL2", measured, text))
    _score("GPTQ, on its own text", _quantized("--format", "gptq"), text)
    for bits in _OTHER_BITS:
        reuse: list[Argument] = ["--measurement", measured / "measurement.json"]
        points.append(_score("EXL2", _quantized(*_exl2(bits), *calibrated, *reuse), text))
    for bits in (_MEASURED_BITS, *_OTHER_BITS):
        points.append(_score("EXL2, --rtn", _quantized(*_exl2(bits), "--rtn"), text))
    if svg:
        save(_chart(points), svg)


def _exl2(bits: float) -> list[Argument]:
    return ["--format", "exl2", "--bits", str(bits)]


def _quantized(*options: Argument) -> Path:
    def quantize(output: Path) -> None:
        source, started = dense_checkpoint(Model.SMALL), time.monotonic()
        run(program("text-generation-server"), "quantize", source, output, *options)
        (output / _SECONDS).write_text(json.dumps(time.monotonic() - started))

    key = hashlib.sha256(" ".join(map(str, options)).encode()).hexdigest()[:12]
    return cached(f"quantizer/{key}", quantize)


def _score(series: str, directory: Path, text: Path) -> Point:
    model, original = (
        Checkpoint.open(str(it)) for it in (directory, dense_checkpoint(Model.SMALL))
    )
    perplexity, comparison = evaluate(model, original, text, _WINDOWS)
    assert comparison is not None
    bits = weight_sizes(model).bits_per_weight
    seconds = json.loads((directory / _SECONDS).read_text())
    typer.echo(
        f"| {series} | {bits:.2f} | {comparison.divergence:.4f} ± {comparison.standard_error:.4f} "
        f"| {perplexity:.2f} | {comparison.agreement:.1%} | {seconds:.0f} |"
    )
    return Point(series, bits, comparison.divergence)


def _chart(points: list[Point]) -> Figure:
    chart = Figure(figsize=(6, 3.8), layout="constrained")
    axes = chart.subplots()
    for series, marker in zip(dict.fromkeys(p.series for p in points), "s^oo", strict=True):
        own = sorted((p.bits_per_weight, p.divergence) for p in points if p.series == series)
        axes.semilogy(*zip(*own, strict=True), marker=marker, label=series)
    axes.set(xlabel="Bits per weight, scales included", ylabel="Mean KL divergence, in nats")
    axes.set_title("SmolLM2-135M-Instruct")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return chart


if __name__ == "__main__":
    run_app(measure)
