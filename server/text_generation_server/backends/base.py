"""What a backend provides.

Activations are [rows, width] tensors that belong to the backend. A model only passes them from
one operation to the next, which lets a backend record the calls instead of running them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from text_generation_server.distributed.group import ALONE, Group
from text_generation_server.weights import DenseMatrix, Matrix


class Span(NamedTuple):
    """Positions `start` to `stop` of one sequence. All earlier ones are in its blocks."""

    start: int
    stop: int
    blocks: list[int]
    adapter: int = 0
    """Its LoRA adapter, counted from 1. 0 is the base model."""


class Batch(NamedTuple):
    """The input of a forward pass: the spans' tokens in turn, one to a row."""

    token_ids: list[int]
    spans: list[Span]
    output_rows: list[int]
    """The rows whose logits are wanted."""


Logits = NDArray[np.float32]
"""Logits on the host: one row of them, or several."""


class Draw(NamedTuple):
    """How to choose one token. The filters apply in this order, and None turns one off."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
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


Nonlinearity = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Activation(NamedTuple):
    """`kind(x) * factors`. When `gated`, x is the first half, times the second."""

    kind: Nonlinearity
    gated: bool
    factors: Tensor | None = None


class Weights(NamedTuple):
    """The products of one input with each matrix, side by side, plus `bias`."""

    matrices: Sequence[Matrix]
    bias: Tensor | None = None


class Mlp(NamedTuple):
    up: Weights
    activation: Activation
    down: Weights


class LowRank(NamedTuple):
    """What one adapter adds to a projection's outputs from `first_column` on: `x @ a @ b`."""

    adapter: int
    first_column: int
    a: Tensor
    """float32 [inputs, rank]."""
    b: Tensor
    """float32 [rank, columns]."""


Operation = Callable[[Tensor], Tensor]
BatchOperation = Callable[[Batch], Tensor]

PagedAttention = Callable[[Tensor, Tensor, Batch], Tensor]
"""One layer's attention with its KV cache: (qkv, angles, batch) to the heads' outputs.

It rotates, stores the new keys and values, and attends causally from the cache. `qkv` has all query
heads, then the key heads, then the value heads. `angles` comes from `Backend.rotary`; where it is
narrower than a head, the rest of the head is not rotated.
"""

Experts = Callable[[Tensor, Tensor], Tensor]
"""(x, the router's logits) to the weighted sum of the chosen experts' outputs."""

LowRankUpdate = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(x, y, adapters) to y, which it may overwrite, plus what each row's adapter adds for its x."""


class Backend(ABC):
    """Methods that take weights return an operation, which keeps them in its own layout."""

    device_type: str
    dtype: str
    description: str
    """For the log: what computes, and how."""
    block_size: int
    preferred_step_tokens: int
    preferred_step_milliseconds: int | None = None
    """How long a step with prompts in it should take, where a full one could take longer."""
    max_steps_in_flight: int = 1
    fuses_matrices: bool = True
    """Whether matrices that line up should reach `linear` as one."""
    group: Group = ALONE
    """The shards that compute the model together."""

    @abstractmethod
    def embedding(
        self, table: DenseMatrix, scale: float, first_id: int | None = None
    ) -> BatchOperation:
        """Each token's column of `table`, times `scale`.

        With `first_id` the table holds the ids from that one on, and any other gives zeros.
        """

    @abstractmethod
    def rotary(self, frequencies: Tensor, magnitude: float = 1.0) -> BatchOperation:
        """The cosines, then the sines, of each position times `frequencies`, times `magnitude`."""

    @abstractmethod
    def linear(self, weights: Weights) -> Operation: ...

    def mlp(self, up: Weights, activation: Activation, down: Weights) -> Operation:
        """The three in turn. A backend may fuse them."""
        expand, activate, reduce = self.linear(up), self.activation(activation), self.linear(down)
        return lambda x: reduce(activate(expand(x)))

    @abstractmethod
    def experts(self, mlps: Iterable[Mlp], chosen: int, renormalize: bool) -> Experts:
        """Each row goes through the `chosen` MLPs with the highest logits, the first if they tie.

        Their weights are the softmax of all logits, or with `renormalize` of the chosen ones. All
        have the same shapes and activation. `mlps` reads each from disk when it is asked for.
        """

    @abstractmethod
    def adapters(self, batch: Batch) -> Tensor:
        """Each token's adapter, for `low_rank`. It may pass through `select_outputs`."""

    @abstractmethod
    def low_rank(self, updates: Sequence[LowRank]) -> LowRankUpdate:
        """An adapter may have no update, or several. Those of one adapter share no column."""

    def compact_head(self, head: Matrix) -> Matrix:
        """The form in which a quantized model's output head is fastest to use."""
        return head

    @abstractmethod
    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, centred: bool) -> Operation:
        """RMSNorm, or with `centred` LayerNorm."""

    @abstractmethod
    def head_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        """RMSNorm of each query head and each key head of `qkv`. The weights are [head_size]."""

    @abstractmethod
    def activation(self, activation: Activation) -> Operation: ...

    @abstractmethod
    def add(self, left: Tensor, right: Tensor) -> Tensor: ...

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`."""

    @abstractmethod
    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of `x` whose logits are wanted."""

    @abstractmethod
    def on_host(self, x: Tensor, update: Callable[[Tensor], object]) -> Tensor:
        """Lets torch code, such as a collective, update `x` in place in every pass."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every shard's `x`, which it may overwrite."""
        return x if self.group.size == 1 else self.on_host(x, self.group.all_reduce)

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every shard's `x` side by side. `widths` has the width of each."""
        return x if self.group.size == 1 else self.group.all_gather(x, widths)

    def finish_loading(self, specs: Sequence[AttentionSpec]) -> None:  # noqa: B027
        """Follows the last weights, and may still change `block_size` and `description`."""

    @abstractmethod
    def attention(self, spec: AttentionSpec, num_blocks: int) -> PagedAttention: ...

    @abstractmethod
    def kv_block_bytes(self, spec: AttentionSpec) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int:
        """Memory that the KV cache could still take."""

    @abstractmethod
    def compile(self, forward: BatchOperation, max_tokens: int, max_outputs: int) -> BatchOperation:
        """`forward`, made fast. Its float32 result is valid until the next call."""

    @abstractmethod
    def sample(self, logits: Logits, draws: Sequence[Draw]) -> list[tuple[int, float]]:
        """Each row's token and its log-probability, which is NaN if the row is no distribution.

        The rows are left as filtered, each up to a constant, with minus infinity for the tokens
        that were ruled out.
        """
