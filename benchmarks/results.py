"""A run's measurements. The fields' names are the keys of the JSON that `--json` writes."""

from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median

from benchmarks.models import Format, Model
from benchmarks.workloads import Metric


@dataclass(frozen=True)
class Comparison:
    """Tokens a second in each round, of one checkpoint and, as `peer_rates`, of its baseline."""

    model: Model
    format: Format
    figure: Metric
    baseline: str
    rates: list[float]
    peer_rates: list[float]

    @property
    def ratios(self) -> list[float]:
        return round_ratios(self.rates, self.peer_rates)

    @property
    def ratio(self) -> float:
        return median(self.ratios)


@dataclass(frozen=True)
class Utilization:
    """Decode's bytes or prefill's multiply-accumulates, beside the most that the machine does."""

    model: Model
    format: Format
    figure: Metric
    work_per_token: int
    rates: list[float]
    ceilings: list[float]
    """The work a second that the probe measured, before and after each round."""

    @property
    def work_per_second(self) -> float:
        return median(self.rates) * self.work_per_token

    @property
    def share(self) -> float:
        return self.work_per_second / median(self.ceilings)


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


@dataclass(frozen=True)
class CacheDivergence:
    """What a quantized KV cache costs, as mean KL divergences on the default CPU path."""

    model: Model
    format: Format
    dtype: str
    tokens: int
    added_nats: float
    """How much further from float32 it is than a float16 cache is."""
    direct_nats: float
    """From the float16 cache. It includes the two runs' different rounding of activations."""


class Feature(StrEnum):
    TOP_P = "top-p against greedy"
    GRAMMAR = "JSON grammar against greedy"
    DRAFTS_ACCEPTED = "speculation on a copied passage"
    DRAFTS_REJECTED = "speculation on fresh text"
    OVERTAKING = "first token of a long prompt against a short one"

    DRAFT_CHAT = "draft model, chat"
    DRAFT_CODE = "draft model, code"
    DRAFT_CLIENTS = "draft model, 16 clients"
    DRAFT_MISSES = "draft model that misses"
    SECOND_START = "second start against the first"
    MAPPED_DECODE = "decode on mapped weights against copied"
    RESUME = "cold first token against after a restart"
    INT8_DECODE = "decode with an int8 cache against float16"
    INT4_DECODE = "decode with an int4 cache against float16"
    INT8_TOKENS = "tokens in an int8 cache against float16"
    INT4_TOKENS = "tokens in an int4 cache against float16"


@dataclass(frozen=True)
class Contrast:
    """Shardline against itself: each round's figure, and that of what it is measured against."""

    model: Model
    format: Format
    feature: Feature
    unit: str
    values: list[float]
    baseline_values: list[float]
    note: str = ""

    @property
    def ratios(self) -> list[float]:
        return round_ratios(self.values, self.baseline_values)

    @property
    def ratio(self) -> float:
        return median(self.ratios)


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


@dataclass(frozen=True)
class EmbeddingSpeed:
    """Texts a second in each round, of Shardline and of sentence-transformers."""

    model: str
    rates: list[float]
    peer_rates: list[float]
    peer_batch_size: int
    """The one with which it was fastest."""
    default_peer_rates: list[float]
    least_cosine: float


@dataclass
class Results:
    cpu: str
    threads: int
    peer: str
    kernels: str = ""
    peer_kernels: str = ""
    openvino: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    utilizations: list[Utilization] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)
    same_file_memory: list[SameFileMemory] = field(default_factory=list)
    contrasts: list[Contrast] = field(default_factory=list)
    shard_speeds: list[ShardSpeed] = field(default_factory=list)
    split: ShardingResult | None = None
    embeddings: EmbeddingSpeed | None = None
    kl_divergences: list[Divergence] = field(default_factory=list)
    cache_divergences: list[CacheDivergence] = field(default_factory=list)


def round_ratios(rates: list[float], others: list[float]) -> list[float]:
    """Only rates of the same round are compared, because a machine's speed drifts."""
    return [rate / other for rate, other in zip(rates, others, strict=True)]
