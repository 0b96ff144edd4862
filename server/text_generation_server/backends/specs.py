"""The plain data that a backend's operations take.

The layer tree uses it too, so this module imports no torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.weights import Weight


class Span(NamedTuple):
    """Positions `start` to `stop` of one sequence. All earlier ones are in the KV cache."""

    start: int
    stop: int
    block_table: list[int]
    lora_id: int = 0
    """The sequence's LoRA adapter, counted from 1. 0 is the base model."""


class Batch(NamedTuple):
    """The input of a forward pass: the spans' tokens in turn, one to a row."""

    token_ids: list[int]
    spans: list[Span]
    logits_indices: list[int]
    """The rows whose logits are wanted."""


class SamplingParams(NamedTuple):
    """How to choose one token. The filters apply in this order, and None turns one off."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    noise: float | None = None
    """From 0 to 1: where to cut the cumulative distribution. None takes the likeliest token."""


@dataclass(frozen=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    """How many positions a token sees, itself included."""
    soft_cap: float | None = None
    rotary_dim: int = 0
    """How many elements of a head RoPE rotates, which is 0 without RoPE. Binding fills this in."""


class Qkv(NamedTuple):
    """All query heads, then the key heads, then the value heads."""

    heads: Tensor
    pending_cos_sin: Tensor | None = None
    """A rotation that `rope` has left for `write_cache` to fuse."""


class RoutingSpec(NamedTuple):
    """Each token goes to the `top_k` experts with the highest logits, the first if they tie."""

    top_k: int
    renormalize: bool
    """Whether the experts' weights are the softmax of those `top_k` logits, and not of all."""


ActFn = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Activation(NamedTuple):
    """`act_fn(x) * factors`. When `gated`, x is the first half, and the second multiplies it."""

    act_fn: ActFn
    gated: bool
    factors: Tensor | None = None


class LinearWeights(NamedTuple):
    """A linear layer whose output is `x @ matrix` for each matrix, side by side, plus `bias`."""

    matrices: Sequence[Weight]
    bias: Tensor | None = None


class MlpWeights(NamedTuple):
    up: LinearWeights
    activation: Activation
    down: LinearWeights


class LoraWeights(NamedTuple):
    """What one adapter adds to a linear layer's outputs from `first_column` on: `x @ a @ b`."""

    lora_id: int
    first_column: int
    a: Tensor
    """float32 [inputs, rank]."""
    b: Tensor
    """float32 [rank, columns]."""
