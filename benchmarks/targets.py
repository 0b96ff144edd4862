"""What the project holds itself to, and whether a run reached it."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.models import FOUR_BIT_FORMATS, Format, Model
from benchmarks.record import (
    Comparison,
    Contrast,
    Feature,
    Footprint,
    Record,
    ShardSpeed,
    Split,
    round_ratios,
)
from benchmarks.workloads import Figure

_LEAST_RATIO = {
    Figure.DECODE: 1.1,
    Figure.PREFILL: 1.8,
    Figure.CLIENTS: 1.7,
    Figure.SHARED_PREFIX: 8,
}
_LEAST_EXL2_DECODE_RATIO = 1.3
_SUFFICIENT_BANDWIDTH_SHARE = 0.8
_MEMORY_PER_WEIGHT_BYTE = 1.2
_MEMORY_ALLOWANCE = 200e6
_MOST_READY_SECONDS = 15
_MOST_KL_DIVERGENCE = 0.004
_LEAST_SHARDED_RATIO = 0.8
_MOST_SHARDED_DIFFERENCE = 0.001
_MOST_SHARD_SHARE = 0.6
_LEAST_FEATURE_RATIO = {
    Feature.TOP_P: 0.9,
    Feature.GRAMMAR: 0.9,
    Feature.GUESSES_HIT: 1.5,
    Feature.GUESSES_MISS: 0.95,
    Feature.OVERTAKING: 10,
}


@dataclass(frozen=True)
class Verdict:
    subject: str
    measured: str
    target: str
    met: bool


def judge(record: Record) -> list[Verdict]:
    speeds = [_speed(record, comparison) for comparison in record.comparisons]
    return [
        *filter(None, speeds),
        *_widths(record),
        *map(_memory, record.footprints),
        *(_start_up(launch) for launch in record.footprints if launch.model is Model.LARGE),
        *_accuracy(record),
        *map(_feature, record.contrasts),
        *map(_shard_speed, record.shard_speeds),
        *(_split(record.split) if record.split else ()),
    ]


def _speed(record: Record, comparison: Comparison) -> Verdict | None:
    model, format_, figure = comparison.model, comparison.format, comparison.figure
    if format_ not in FOUR_BIT_FORMATS:
        return None
    subject, ratio = f"{model} {format_} {figure}", comparison.ratio
    if figure not in _LEAST_RATIO:
        return Verdict(subject, f"{ratio:.2f}x", "> 1x", ratio > 1)

    is_decode = figure is Figure.DECODE
    least = (
        _LEAST_EXL2_DECODE_RATIO if is_decode and format_ is Format.EXL2 else _LEAST_RATIO[figure]
    )
    if not (is_decode and model is Model.LARGE):
        return Verdict(subject, f"{ratio:.2f}x", f">= {least}x", ratio >= least)
    share = record.traffic[model].share(comparison)
    return Verdict(
        subject,
        f"{ratio:.2f}x, {share:.0%}",
        f">= {least}x or {_SUFFICIENT_BANDWIDTH_SHARE:.0%} of bandwidth",
        ratio >= least or share >= _SUFFICIENT_BANDWIDTH_SHARE,
    )


def _widths(record: Record) -> Iterator[Verdict]:
    """Fewer bits must decode faster, and more may cost only what they weigh."""
    rates = {
        comparison.format: comparison.rates
        for comparison in record.comparisons
        if comparison.model is Model.LARGE and comparison.figure is Figure.DECODE
    }
    for format_ in (Format.EXL2_NARROW, Format.EXL2_WIDE):
        if format_ in rates and Format.EXL2 in rates:
            sizes = record.traffic[Model.LARGE].bytes_per_token
            size = sizes[format_] / sizes[Format.EXL2]
            time = median(round_ratios(rates[Format.EXL2], rates[format_]))
            target, met = ("< 1x", time < 1) if size < 1 else (f"<= {size:.2f}x", time <= size)
            subject = f"{Model.LARGE} {format_} decode against {Format.EXL2}"
            yield Verdict(subject, f"{time:.2f}x time, {size:.2f}x size", target, met)


def _memory(launch: Footprint) -> Verdict:
    weights = _MEMORY_PER_WEIGHT_BYTE * launch.weight_files
    budget = weights + launch.kv_in_use + launch.bare_torch + _MEMORY_ALLOWANCE
    return Verdict(
        f"{launch.model} {launch.format} peak memory, {launch.kv_tokens} tokens",
        f"{launch.peak_memory / 1e6:.0f} MB",
        f"<= {budget / 1e6:.0f} MB",
        launch.peak_memory <= budget,
    )


def _start_up(launch: Footprint) -> Verdict:
    return Verdict(
        f"{launch.model} {launch.format} time to ready",
        f"{launch.ready_seconds:.1f} s",
        f"<= {_MOST_READY_SECONDS} s",
        launch.ready_seconds <= _MOST_READY_SECONDS,
    )


def _accuracy(record: Record) -> Iterator[Verdict]:
    for format_, divergence in record.kl_divergences.items():
        yield Verdict(
            f"{Model.SMALL} {format_} KL from float32",
            f"{divergence:.4f}",
            f"<= {_MOST_KL_DIVERGENCE}",
            divergence <= _MOST_KL_DIVERGENCE,
        )


def _shard_speed(speed: ShardSpeed) -> Verdict:
    ratio, through_gloo = (
        median(round_ratios(rates, speed.one_shard))
        for rates in (speed.two_shards, speed.two_through_gloo)
    )
    return Verdict(
        f"{Model.LARGE} {speed.figure}, two shards against one",
        f"{ratio:.2f}x ({through_gloo:.2f}x through Gloo)",
        f">= {_LEAST_SHARDED_RATIO}x",
        ratio >= _LEAST_SHARDED_RATIO,
    )


def _split(split: Split) -> Iterator[Verdict]:
    difference, largest = split.largest_logprob_difference, max(split.shard_bytes)
    yield Verdict(
        "72b layers, log-probabilities of two shards against one",
        f"{difference:.6f}",
        f"<= {_MOST_SHARDED_DIFFERENCE}",
        difference <= _MOST_SHARDED_DIFFERENCE,
    )
    whole = split.whole_bytes
    yield Verdict(
        "72b layers, weight memory of the larger shard",
        f"{largest / whole:.1%}: {largest / 1e6:.0f} of {whole / 1e6:.0f} MB",
        f"<= {_MOST_SHARD_SHARE:.0%}",
        largest <= _MOST_SHARD_SHARE * whole,
    )


def _feature(contrast: Contrast) -> Verdict:
    least, ratios = _LEAST_FEATURE_RATIO[contrast.feature], contrast.ratios
    return Verdict(
        f"{Model.SMALL} {contrast.feature}",
        f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        f">= {least}x",
        median(ratios) >= least,
    )
