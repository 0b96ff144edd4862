"""The performance targets, and whether a run met them."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.models import (
    CONVERTED_FORMATS,
    FOUR_BIT_FORMATS,
    FOUR_BIT_GGUF_FORMATS,
    GGUF_FORMATS,
    HYBRID_MODELS,
    OPENVINO,
    Format,
    Model,
)
from benchmarks.results import (
    CacheDivergence,
    Comparison,
    Contrast,
    Divergence,
    EmbeddingSpeed,
    Feature,
    Footprint,
    Results,
    SameFileMemory,
    ShardingResult,
    ShardSpeed,
    Utilization,
    round_ratios,
)
from benchmarks.workloads import Metric


@dataclass(frozen=True)
class Verdict:
    subject: str
    measured: str
    target: str
    met: bool
    goal: str = ""
    goal_met: bool = False


@dataclass(frozen=True)
class Target:
    """A floor that a run must reach, and perhaps a goal beyond it."""

    floor: float
    goal: float | None = None
    relation: str = ">="

    def judge(self, subject: str, value: float, style: str = "{:.2f}x") -> Verdict:
        holds = {">=": operator.ge, ">": operator.gt, "<=": operator.le}[self.relation]
        floor = f"{self.relation} {style.format(self.floor)}"
        verdict = Verdict(subject, style.format(value), floor, holds(value, self.floor))
        if self.goal is None:
            return verdict
        return replace(verdict, goal=style.format(self.goal), goal_met=holds(value, self.goal))


def _at_most(floor: float, goal: float | None = None) -> Target:
    return Target(floor, goal, "<=")


_FASTER = Target(1, relation=">")
_AGAINST_Q4_0 = {
    Metric.DECODE: Target(1.1),
    Metric.PREFILL: Target(1.8),
    Metric.CLIENTS: Target(1.7),
    Metric.SHARED_PREFIX: Target(8),
    Metric.LONG_DECODE: _FASTER,
    Metric.LONG_PREFILL: _FASTER,
}
_EXL2_DECODE = Target(1.3)
_LARGE_PREFILL = Target(2.8, 3.5)
_AGAINST_OPENVINO = {Metric.PREFILL: Target(1.7, 2.2), Metric.CLIENTS: Target(1.8, 2.2)}
_SAME_FILE = {Metric.DECODE: Target(1.1), Metric.PREFILL: Target(1.8), Metric.CLIENTS: Target(2)}
_HYBRID = {Metric.DECODE: Target(1.1), Metric.PREFILL: Target(1.6)}
_SLOWER_PATH = {Metric.DECODE: Target(0.5)}
_BANDWIDTH_SHARE = Target(0.8, 0.95)
# So near the machine's ceiling, the ratio to llama.cpp says more about llama.cpp.
_SUFFICIENT_SHARE = 0.8

_MEMORY_PER_WEIGHT_BYTE = 1.2
_MEMORY_ALLOWANCE = 200e6
_READY_SECONDS = _at_most(15)
_KL_DIVERGENCE = _at_most(0.004)
_TWIN_DIVERGENCE = _at_most(0.005)
_ADDED_DIVERGENCE = {"int8": _at_most(0.002), "int4": _at_most(0.03)}
_EMBEDDING_SPEED = Target(1.5)
_EMBEDDING_COSINE = Target(0.999, relation=">")
_MIN_SHARDED_RATIO = 0.8
_SHARDED_DIFFERENCE = _at_most(0.001)
_MAX_SHARD_SHARE = 0.6
_SMALL_FEATURES = {
    Feature.TOP_P: Target(0.9),
    Feature.GRAMMAR: Target(0.9),
    Feature.DRAFTS_ACCEPTED: Target(1.5),
    Feature.DRAFTS_REJECTED: Target(0.95),
    Feature.OVERTAKING: Target(10),
}
_LARGE_FEATURES = {
    Feature.DRAFT_CHAT: Target(1.3, 1.8),
    Feature.DRAFT_CODE: Target(1.3, 1.8),
    Feature.DRAFT_CLIENTS: Target(0.95, 1),
    Feature.DRAFT_MISSES: Target(0.95, 1),
    Feature.SECOND_START: _at_most(0.4, 0.2),
    # The two should be equal, and the floor leaves room for the noise between rounds.
    Feature.MAPPED_DECODE: Target(0.97, 1),
    Feature.RESUME: Target(20, 100),
    Feature.INT8_DECODE: Target(1.2),
    Feature.INT4_TOKENS: Target(3.4),
}


def check_targets(results: Results) -> list[Verdict]:
    same_files = [each for each in results.same_file_memory if _is_same_file(each)]
    launches = [launch for launch in results.footprints if launch.format in CONVERTED_FORMATS]
    verdicts = [
        *map(_bandwidth_share, results.utilizations),
        *(_speed(results, comparison) for comparison in results.comparisons),
        *_widths(results),
        *map(_weight_memory, same_files),
        *map(_memory, launches),
        *(_start_up(launch) for launch in launches if launch.model is Model.LARGE),
        *map(_accuracy, results.kl_divergences),
        *map(_cache_accuracy, results.cache_divergences),
        *map(_feature, results.contrasts),
        *map(_shard_speed, results.shard_speeds),
        *(_split(results.split) if results.split else ()),
        *(_embeddings(results.embeddings) if results.embeddings else ()),
    ]
    return [verdict for verdict in verdicts if verdict]


def _is_headline(figure: Comparison | Utilization) -> bool:
    return figure.model is Model.LARGE and figure.format in FOUR_BIT_FORMATS


def _is_same_file(figure: Comparison | SameFileMemory) -> bool:
    return figure.model is Model.LARGE and figure.format in FOUR_BIT_GGUF_FORMATS


def _bandwidth_share(usage: Utilization) -> Verdict | None:
    if not (_is_headline(usage) and usage.figure is Metric.DECODE):
        return None
    subject = f"{usage.model} {usage.format} decode, share of the bandwidth"
    return _BANDWIDTH_SHARE.judge(subject, usage.share, "{:.1%}")


def _speed_target(comparison: Comparison) -> Target | None:
    format_, metric = comparison.format, comparison.figure
    if comparison.baseline == str(OPENVINO):
        return _AGAINST_OPENVINO.get(metric) if _is_headline(comparison) else None
    if _is_same_file(comparison):
        return _SAME_FILE.get(metric)
    if comparison.model in HYBRID_MODELS:
        return _HYBRID.get(metric) if format_ is Format.Q4_K_M else None
    if format_ in (Format.GENERIC, Format.EXL3):
        return _SLOWER_PATH.get(metric)
    if _is_headline(comparison) and metric is Metric.PREFILL:
        return _LARGE_PREFILL
    if format_ is Format.EXL2 and metric is Metric.DECODE:
        return _EXL2_DECODE
    return _AGAINST_Q4_0[metric] if format_ in FOUR_BIT_FORMATS else None


def _speed(results: Results, comparison: Comparison) -> Verdict | None:
    target = _speed_target(comparison)
    if target is None:
        return None
    cell = comparison.model, comparison.format, comparison.figure
    verdict = target.judge(f"{' '.join(cell)} against {comparison.baseline}", comparison.ratio)
    shares = {(each.model, each.format, each.figure): each.share for each in results.utilizations}
    if not (_is_headline(comparison) and cell in shares) or comparison.baseline == str(OPENVINO):
        return verdict
    return replace(
        verdict,
        measured=f"{verdict.measured}, {shares[cell]:.0%}",
        target=f"{verdict.target} or {_SUFFICIENT_SHARE:.0%} of the ceiling",
        met=verdict.met or shares[cell] >= _SUFFICIENT_SHARE,
    )


def _widths(results: Results) -> Iterator[Verdict]:
    """Fewer bits must decode faster, and more bits may be slower only in proportion to size."""
    decodes = {
        each.format: each
        for each in results.utilizations
        if each.model is Model.LARGE and each.figure is Metric.DECODE
    }
    for format_ in (Format.EXL2_NARROW, Format.EXL2_WIDE):
        if format_ in decodes and Format.EXL2 in decodes:
            usual, other = decodes[Format.EXL2], decodes[format_]
            size = other.work_per_token / usual.work_per_token
            time = median(round_ratios(usual.rates, other.rates))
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


def _weight_memory(usage: SameFileMemory) -> Verdict:
    subject = f"{usage.model} {usage.format} peak memory of the weights against the file"
    return _at_most(_MEMORY_PER_WEIGHT_BYTE).judge(subject, usage.weights_peak / usage.file)


def _start_up(launch: Footprint) -> Verdict:
    subject = f"{launch.model} {launch.format} time to ready"
    return _READY_SECONDS.judge(subject, launch.ready_seconds, "{:.1f} s")


def _accuracy(divergence: Divergence) -> Verdict:
    has_twin = divergence.format in GGUF_FORMATS
    reference = "its float32 twin" if has_twin else "float32"
    subject = f"{divergence.model} {divergence.format} KL from {reference}"
    target = _TWIN_DIVERGENCE if has_twin else _KL_DIVERGENCE
    return target.judge(f"{subject}, {divergence.tokens} tokens", divergence.nats, "{:.4f}")


def _cache_accuracy(cache: CacheDivergence) -> Verdict:
    subject = f"{cache.model} {cache.format} KL that {cache.dtype} adds, {cache.tokens} tokens"
    verdict = _ADDED_DIVERGENCE[cache.dtype].judge(subject, cache.added_nats, "{:.4f}")
    return replace(verdict, measured=f"{verdict.measured} ({cache.direct_nats:.4f} from float16)")


def _shard_speed(speed: ShardSpeed) -> Verdict:
    ratio, through_gloo = (
        median(round_ratios(rates, speed.one_shard))
        for rates in (speed.two_shards, speed.two_through_gloo)
    )
    return Verdict(
        f"{Model.LARGE} {speed.figure}, two shards against one",
        f"{ratio:.2f}x ({through_gloo:.2f}x through Gloo)",
        f">= {_MIN_SHARDED_RATIO}x",
        ratio >= _MIN_SHARDED_RATIO,
    )


def _split(split: ShardingResult) -> Iterator[Verdict]:
    subject = "72b layers, log-probabilities of two shards against one"
    yield _SHARDED_DIFFERENCE.judge(subject, split.largest_logprob_difference, "{:.6f}")
    whole, largest = split.whole_bytes, max(split.shard_bytes)
    yield Verdict(
        "72b layers, weight memory of the larger shard",
        f"{largest / whole:.1%}: {largest / 1e6:.0f} of {whole / 1e6:.0f} MB",
        f"<= {_MAX_SHARD_SHARE:.0%}",
        largest <= _MAX_SHARD_SHARE * whole,
    )


def _embeddings(speed: EmbeddingSpeed) -> Iterator[Verdict]:
    ratio, against_default = (
        median(round_ratios(speed.rates, rates))
        for rates in (speed.peer_rates, speed.default_peer_rates)
    )
    subject = f"embeddings against sentence-transformers in batches of {speed.peer_batch_size}"
    verdict = _EMBEDDING_SPEED.judge(subject, ratio)
    more = f"{median(speed.rates):.0f} texts/s, {against_default:.2f}x its default"
    yield replace(verdict, measured=f"{verdict.measured} ({more})")
    yield _EMBEDDING_COSINE.judge("embeddings, least cosine", speed.least_cosine, "{:.6f}")


def _feature(contrast: Contrast) -> Verdict | None:
    targets = _LARGE_FEATURES if contrast.model is Model.LARGE else _SMALL_FEATURES
    if contrast.feature not in targets:
        return None
    subject = f"{contrast.model} {contrast.format} {contrast.feature}"
    return targets[contrast.feature].judge(subject, contrast.ratio)
