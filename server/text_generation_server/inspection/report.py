"""What `inspect` finds. The fields' names are the keys of its JSON."""

from dataclasses import dataclass, field

from text_generation_server.inspection.dry_run import StoredMatrix


@dataclass(frozen=True)
class Layer:
    bits_per_weight: float | None
    qkv_fused: bool | None
    """None if the layer has a problem."""
    qkv_reason: str | None
    """Why Q, K and V are not fused."""
    window: int | None
    matrices: list[StoredMatrix]


@dataclass
class Report:
    """What a problem kept from being known is None, or empty."""

    model: str
    commit: str | None = None
    family: str | None = None
    format: str | None = None
    bits_per_weight: float | None = None
    embedding: StoredMatrix | None = None
    head: StoredMatrix | None = None
    """The embedding again, if the two are tied."""
    weight_bytes: int | None = None
    cache_bytes_per_token: int | None = None
    max_positions: int | None = None
    tokens: int | None = None
    shard_counts: list[int] = field(default_factory=list)
    even_shard_counts: list[int] = field(default_factory=list)
    """Those that give every shard as many heads."""
    layers: list[Layer] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """About settings that a start would ignore."""
    problems: list[str] = field(default_factory=list)
    complete: bool = False
    """Whether every check could be made. If not, there may be further problems."""
