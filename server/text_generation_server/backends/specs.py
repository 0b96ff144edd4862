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


class StateUpdate(NamedTuple):
    """What a span does to its sequence's recurrent state, in every layer that has one.

    A state cannot be rewound, so tokens that may be taken back stay out of it. Their inputs wait
    in the state's ring, and the next span replays those that were accepted. The defaults describe
    a lone sequence without draft tokens.
    """

    own: int = 0
    """The state that the span advances. No other span of the batch names it."""
    restored: int | None = None
    """A checkpoint to start from, in place of `own`. At position 0 the start is all zeros."""
    replayed: int = 0
    """How many positions the state is behind the span. They are the first in `own`'s ring."""
    tentative: int = 0
    """How many of the span's last tokens go to the ring, and not into the state."""
    saves: tuple[tuple[int, int], ...] = ()
    """Checkpoints to write, as (position, state) in rising order.

    Each is a copy of `own` once it has absorbed the tokens before that position. The positions lie
    above `start - replayed`, and at most at `stop - tentative`.
    """


class Span(NamedTuple):
    """Positions `start` to `stop` of one sequence.

    All earlier ones are in the KV cache. In a model without recurrent states, they may also be in
    the spans that come directly before this one in its batch, with the same tables.
    """

    start: int
    stop: int
    block_table: list[int]
    lora_id: int = 0
    """The sequence's LoRA adapter, counted from 1. 0 is the base model."""
    window_table: list[int] | None = None
    """The block table of the layers with a sliding window, if they have a pool of their own.

    Entries that lie wholly behind the window of `start` are stale: they name blocks of the pool
    that may hold anything.
    """
    state: StateUpdate = StateUpdate()
    is_bidirectional: bool = False
    """Whether a token also sees the span's later tokens, in the layers that allow it.

    Such a span is an encoder's input, or an image up to its end.
    """

    def table_for(self, spec: AttentionSpec) -> list[int]:
        return self.window_table if spec.window and self.window_table else self.block_table


class Batch(NamedTuple):
    """The input of a forward pass: the spans' tokens in turn, one to a row."""

    token_ids: list[int]
    spans: list[Span]
    logits_indices: list[int]
    """The rows whose logits are wanted."""


def batch_without_cache(token_ids: list[int], block_size: int) -> Batch:
    """One sequence in made-up blocks, for the operations that touch no cache."""
    count = len(token_ids)
    return Batch(token_ids, [Span(0, count, list(range(count // block_size + 1)))], [])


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
    """How many positions a token sees up to its own, itself included. It hides no later ones."""
    soft_cap: float | None = None
    rotary_dim: int = 0
    """How many elements of a head RoPE rotates, which is 0 without RoPE. Binding fills this in."""
    latent_size: int = 0
    """In latent attention (MLA), the value is this many last elements of the key.

    There are then no value heads, and the cache holds each key once.
    """
    temperature: Temperature | None = None
    has_sinks: bool = False
    """Whether `attention` will be given sinks. Binding fills this in."""
    allows_bidirectional: bool = False
    """Whether the layer honours `Span.is_bidirectional`. If not, every span is causal in it."""

    @property
    def value_size(self) -> int:
        """The width of a head's output."""
        return self.latent_size or self.head_size


class Temperature(NamedTuple):
    """A query at `position` is multiplied by `1 + beta * ln(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True)
class ConvSpec:
    """A depthwise causal convolution. Its state is the last `kernel_size - 1` inputs."""

    channels: int
    kernel_size: int

    @property
    def state_values(self) -> int:
        return (self.kernel_size - 1) * self.channels

    @property
    def input_values(self) -> int:
        """The width of a token's entry in the ring."""
        return self.channels


@dataclass(frozen=True)
class DeltaSpec:
    """The gated delta rule. Its state is a [key_size, value_size] matrix for each value head.

    Consecutive value heads share a key head, as query heads do in attention.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_values(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    @property
    def input_values(self) -> int:
        """The width of a token's entry in the ring."""
        return self.qkv_width + 2 * self.value_heads


StateSpec = ConvSpec | DeltaSpec


class Qkv(NamedTuple):
    """All query heads, then the key heads, then the value heads if there are any."""

    heads: Tensor
    pending_cos_sin: Tensor | None = None
    """A rotation that `rope` has left for `write_cache` to fuse."""


class RoutingSpec(NamedTuple):
    """Each token goes to the `top_k` experts with the highest scores, the first if they tie.

    The experts' weights are their scores. Binding fills in the tensors, from `Backend.constant`.
    """

    top_k: int
    renormalize: bool
    """Whether the weights of those `top_k` are divided by their sum."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the router's logits into scores."""
    groups: int = 1
    top_groups: int = 1
    """Of `groups` equal runs of experts, only those whose two best scores add up highest count."""
    scale: float = 1.0
    """This multiplies the weights, after any renormalization."""
    selection_bias: Tensor | None = None
    """This is added to the scores that choose the groups and experts, and not to the weights."""
    expert_scales: Tensor | None = None
    """Like `scale`, for each expert."""


ActFn = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity", "swiglu_oai"]
"""gpt-oss's `swiglu_oai` is `x * sigmoid(1.702 * x)`, and adds 1 to the half that it gates."""

SWIGLU_OAI_ALPHA = 1.702


class Activation(NamedTuple):
    """`act_fn(x) * factors`. When `gated`, x is the first half, and the second multiplies it."""

    act_fn: ActFn
    gated: bool
    factors: Tensor | None = None
    limit: float | None = None
    """If set, x is first clamped from above to this, and the second half on both sides."""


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
