"""What `inspect` finds. The fields' names are the keys of its JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class StoredMatrix:
    module: str
    weights: int
    stored_bytes: int
    """This counts scales, zero points and tables."""
    widths: Sequence[float]
    """The bit widths of its values. A trellis may have a half."""


def average_bits(matrices: Iterable[StoredMatrix]) -> float | None:
    sizes = [(matrix.stored_bytes, matrix.weights) for matrix in matrices]
    return 8 * sum(size for size, _ in sizes) / sum(count for _, count in sizes) if sizes else None


@dataclass(frozen=True)
class LayerReport:
    bits_per_weight: float | None
    qkv_fused: bool | None
    """Whether the mixer's input projections become one matrix. None if the layer has a problem."""
    qkv_reason: str | None
    """Why they are not fused."""
    window: int | None
    matrices: list[StoredMatrix]
    mixer: str
    """The kind of attention, or of the recurrent layer in its place."""


@dataclass(frozen=True)
class MtpReport:
    """What an MTP head adds to the model's sizes when it drafts."""

    stored_bytes: int
    cache_bytes_per_token: int


@dataclass
class Report:
    """A field is None, or empty, when a problem stopped `inspect` from reading it."""

    model: str
    commit: str | None = None
    family: str | None = None
    task: str | None = None
    """What a start with no flags would serve it for: `generate`, `embed` or `rerank`."""
    format: str | None = None
    bits_per_weight: float | None = None
    embedding: StoredMatrix | None = None
    head: StoredMatrix | None = None
    """The embedding again, if the two are tied."""
    per_layer_embedding: StoredMatrix | None = None
    weight_bytes: int | None = None
    cache_bytes_per_token: int | None = None
    quantized_cache_bytes_per_token: dict[str, int] | None = None
    """For each `--kv-cache-dtype` of the CPU, if the model can use them."""
    window_bytes_per_token: int | None = None
    """The part of `cache_bytes_per_token` that is needed for the last `window` tokens only."""
    window: int | None = None
    state_bytes: int | None = None
    """One request's recurrent state, or one checkpoint of it."""
    mtp_head: MtpReport | None = None
    max_positions: int | None = None
    tokens: int | None = None
    shard_counts: list[int] = field(default_factory=list)
    even_shard_counts: list[int] = field(default_factory=list)
    """The counts that give every shard the same number of heads."""
    layers: list[LayerReport] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """One for each setting that a start would ignore, and for an MTP head that it would."""
    problems: list[str] = field(default_factory=list)
    complete: bool = False
    """Whether every check could be made. If not, there may be further problems."""
