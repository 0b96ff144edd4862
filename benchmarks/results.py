"""A run's measurements. The fields' names are the keys of the JSON that `--json` writes."""

from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median

from benchmarks.models import Baseline, Format, Model, baseline_of
from benchmarks.workloads import Metric


@dataclass(frozen=True)
class Comparison:
    """Tokens a second in each round, of one checkpoint and, as `peer_rates`, of its baseline."""

    model: Model
    format: Format
    figure: Metric
    rates: list[float]
    peer_rates: list[float]

    @property
    def baseline(self) -> Baseline:
        return baseline_of(self.format)

    @property
    def ratios(self) -> list[float]:
        return round_ratios(self.rates, self.peer_rates)

    @property
    def ratio(self) -> float:
        return median(self.ratios)


@dataclass(frozen=True)
class MemoryTraffic:
    """The bytes that decoding reads per token, and the best read bandwidth that was measured."""

    bytes_per_token: dict[Format, int]
    peer_bytes_per_token: int
    read_bandwidth: float

    def share(self, decode: Comparison) -> float:
        return median(decode.rates) * self.bytes_per_token[decode.format] / self.read_bandwidth

    def peer_share(self, decode: Comparison) -> float:
        return median(decode.peer_rates) * self.peer_bytes_per_token / self.read_bandwidth


@dataclass(frozen=True)
class Footprint:
    """The start-up time and memory of one launch of Shardline. Sizes are in bytes."""

    model: Model
    format: Format
    ready_seconds: float
    peak_memory: int
    weight_files: int
    kv_tokens: int
    kv_in_use: int
    bare_torch: int


@dataclass(frozen=True)
class SameFileMemory:
    """The resident bytes of both servers on one GGUF file, over all of their processes."""

    model: Model
    format: Format
    file: int
    loading_peak: int
    """The peak when the server became ready, before any request used the KV cache."""
    peak: int
    resident: int
    """After the last round."""
    kv_in_use: int
    weightless: int
    """What the same server holds with next to no weights."""
    peer_peak: int
    peer_kv: int

    @property
    def weights_resident(self) -> int:
        return self.resident - self.kv_in_use - self.weightless

    @property
    def weights_peak(self) -> int:
        """The KV cache is not taken off a peak that came while loading, which it would hide."""
        return max(self.loading_peak, self.peak - self.kv_in_use) - self.weightless


@dataclass(frozen=True)
class Divergence:
    """The mean KL divergence of the default CPU path from float32 on the same weights."""

    model: Model
    format: Format
    tokens: int
    nats: float


class Feature(StrEnum):
    TOP_P = "top-p against greedy"
    GRAMMAR = "JSON grammar against greedy"
    DRAFTS_ACCEPTED = "speculation on a copied passage"
    DRAFTS_REJECTED = "speculation on fresh text"
    OVERTAKING = "first token of a short prompt against a long one"


@dataclass(frozen=True)
class FeatureSpeedup:
    """How many times faster Shardline was with a feature than without it, in each round."""

    feature: Feature
    ratios: list[float]


@dataclass(frozen=True)
class ShardSpeed:
    """Tokens a second in each round, with the same total number of threads."""

    figure: Metric
    one_shard: list[float]
    two_shards: list[float]
    two_through_gloo: list[float]


@dataclass(frozen=True)
class ShardingResult:
    """Layers of Qwen2-72B's shape in float32, on one shard and on two."""

    largest_logprob_difference: float
    whole_bytes: int
    shard_bytes: list[int]


@dataclass
class Results:
    cpu: str
    threads: int
    peer: str
    kernels: str = ""
    peer_kernels: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    traffic: dict[Model, MemoryTraffic] = field(default_factory=dict)
    footprints: list[Footprint] = field(default_factory=list)
    same_file_memory: list[SameFileMemory] = field(default_factory=list)
    contrasts: list[FeatureSpeedup] = field(default_factory=list)
    shard_speeds: list[ShardSpeed] = field(default_factory=list)
    split: ShardingResult | None = None
    kl_divergences: list[Divergence] = field(default_factory=list)


def round_ratios(rates: list[float], others: list[float]) -> list[float]:
    """Only rates of the same round are compared, because a machine's speed drifts."""
    return [rate / other for rate, other in zip(rates, others, strict=True)]
