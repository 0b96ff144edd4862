"""What a backend provides.

Activations are [rows, width] tensors that belong to the backend. A model only passes them from
one operation to the next, which lets a backend record the calls instead of running them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from text_generation_server.backends import host_memory
from text_generation_server.backends.cache import Cache, CacheSpec
from text_generation_server.backends.specs import (
    ActFn,
    Activation,
    AttentionSpec,
    Batch,
    ConvSpec,
    DeltaSpec,
    LinearWeights,
    LoraWeights,
    MlpWeights,
    Qkv,
    RoutingSpec,
    SamplingParams,
    StateSpec,
)
from text_generation_server.distributed.group import ALONE, Group
from text_generation_server.weights import DenseWeight, Weight

Logits = NDArray[np.float32]
"""Logits on the host: one row of them, or several."""

HostRows = NDArray[np.float32]
"""Activations that are kept on the host between passes."""

Operation = Callable[[Tensor], Tensor]
BatchOperation = Callable[[Batch], Tensor]
StepOperation = Callable[[Tensor, Batch], Tensor]

EagerOperation = Callable[[Tensor, Batch | None], Tensor]
"""The batch may be None for an operation that does not read it, and x then has any leading axes."""

Routing: TypeAlias = Any
"""Each row's experts and their weights, in a form that only the backend knows."""

Experts = Callable[[Tensor, Routing], Tensor]
"""From (x, routing) to the weighted sum of the outputs of each row's experts."""

LoraUpdate = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From (x, y, LoRA ids) to y, which it may overwrite, plus what each row's adapter adds for x."""

CausalConv = Callable[[Tensor, Cache, Batch], Tensor]
"""From (x, the layer's states, batch) to the convolution's output."""

GatedDelta = Callable[[Tensor, Tensor, Cache, Batch], Tensor]
"""From (qkv, gates, the layer's states, batch) to the value heads' outputs."""


class StagedRows:
    """Rows that the host sets before each pass. They replace an activation's, or add to them."""

    def __init__(self, adds: bool = False) -> None:
        self._adds = adds
        self.set(np.zeros(0, np.int64), np.zeros((0, 0), np.float32))

    def set(self, indices: NDArray[np.int64], values: HostRows) -> None:
        self._indices, self._values = from_numpy(indices), from_numpy(values.copy())

    def merge_into(self, x: Tensor, upload: Operation = Tensor.detach) -> Tensor:
        if len(self._indices):
            merge = x.index_add_ if self._adds else x.index_copy_
            merge(0, upload(self._indices), upload(self._values).to(x.dtype))
        return x


class Backend(ABC):
    """Methods that take weights return an operation, which keeps them in its own layout."""

    device_type: str
    dtype: str
    kv_cache_dtype: str | None = None
    """On a host backend, the quantized type that the KV cache has in place of `dtype`."""
    instruction_set: str | None = None
    """That of the native kernels, which only the cpu backend has."""
    description: str
    """This names the device and the kernels in the log."""
    encodings: Collection[str]
    """The weight encodings in this backend's table of kernels."""
    weight_layout: str | None = None
    """What decides its repacked bytes, besides the code. None if it takes no cached weights."""
    block_size: int
    preferred_step_tokens: int
    preferred_step_milliseconds: int | None = None
    """How long a step with prompts in it should take, where a full one could take longer."""
    max_steps_in_flight: int = 1
    fuses_matrices: bool = True
    """Whether matrices that can be concatenated should reach `linear` as one."""
    group: Group = ALONE
    """The shards that compute the model together."""

    def runnable(self, weight: Weight) -> Weight:
        """`weight` itself if a kernel takes its encoding, and otherwise its dense equal."""
        if weight.encoding in self.encodings:
            return weight
        _warn_of_slow_path(self.device_type, weight.encoding)
        return DenseWeight(weight.dequantize().T)

    def constant(self, values: Tensor) -> Tensor:
        """`values` in float32, where this backend computes, for the operations that ask for it."""
        return values.float()

    @abstractmethod
    def embedding(self, table: Weight, scale: float, first_id: int | None = None) -> BatchOperation:
        """Each token's column of `table`, times `scale`.

        With `first_id` the table holds the ids from that one on, and any other gives zeros.
        """

    @abstractmethod
    def position_embedding(self, table: DenseWeight) -> BatchOperation:
        """The column of `table` for each token's position."""

    def from_host(self, rows: HostRows, batch: Batch) -> Tensor:
        """An input of a compiled pass: the first of `rows` as they then are, one for each token.

        A CUDA graph cannot hold it.
        """
        return from_numpy(rows[: len(batch.token_ids)].copy())

    def merge_rows(self, x: Tensor, staged: StagedRows) -> Tensor:
        """`x`, which it may overwrite, with the rows as they are staged when a pass runs.

        A CUDA graph cannot hold it.
        """
        return staged.merge_into(x)

    @abstractmethod
    def linear(self, weights: LinearWeights) -> Operation: ...

    @abstractmethod
    def head_linear(self, weights: Tensor, passed: int = 0) -> Operation:
        """Multiplies each head of a row by its own matrix. `weights` is [heads, inputs, outputs].

        A head has `passed` more elements before its inputs, which are copied before its outputs.
        """

    def mlp(self, up: LinearWeights, activation: Activation, down: LinearWeights) -> Operation:
        """Runs `up`, the activation and `down` in turn. A backend may fuse them."""
        expand, activate, reduce = self.linear(up), self.activation(activation), self.linear(down)
        return lambda x: reduce(activate(expand(x)))

    @abstractmethod
    def route(self, spec: RoutingSpec, logits: Tensor) -> Routing: ...

    @abstractmethod
    def experts(self, mlps: Iterable[MlpWeights], spec: RoutingSpec) -> Experts:
        """All have the same shapes and activation. `mlps` reads each from disk on demand."""

    @abstractmethod
    def lora_ids(self, batch: Batch) -> Tensor:
        """Each token's adapter, for `lora`. It may pass through `select_outputs`."""

    @abstractmethod
    def lora(self, updates: Sequence[LoraWeights]) -> LoraUpdate:
        """An adapter may have no update, or several. Those of one adapter share no column."""

    def expect_only_prefill(self) -> None:  # noqa: B027
        """Says that no later weights will decode, so that their GEMMs are all compute-bound."""

    def compact_head(self, head: Weight) -> Weight:
        """The form in which a quantized model's output head is fastest to use."""
        return head

    @abstractmethod
    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
    ) -> Operation:
        """LayerNorm, or else RMSNorm."""

    @abstractmethod
    def qk_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        """RMSNorm of each query head and each key head of `qkv`. The weights are [head_size]."""

    @abstractmethod
    def head_norm(self, weights: Tensor, epsilon: float) -> Operation:
        """RMSNorm of each head of a row. `weights` is [heads, head size], and covers the row."""

    @abstractmethod
    def cos_sin(self, inv_freq: Tensor, mscale: float = 1.0) -> BatchOperation:
        """The cosines, then the sines, of each position times `inv_freq`, all times `mscale`."""

    def rope(self, spec: AttentionSpec, qkv: Qkv, cos_sin: Tensor) -> Qkv:
        """Rotates as much of each query and key head as `cos_sin` is wide.

        By default this is only noted, and `write_cache` does it in the same pass over the heads.
        """
        return Qkv(qkv.heads, cos_sin)

    @abstractmethod
    def rope_queries(self, spec: AttentionSpec, queries: Tensor, cos_sin: Tensor) -> Tensor:
        """This replaces `rope` and `write_cache` in a layer that reads another's cache."""

    @abstractmethod
    def write_cache(self, spec: AttentionSpec, qkv: Qkv, cache: Cache, batch: Batch) -> Tensor:
        """Stores the keys and the values, and returns the queries for `attention`."""

    @abstractmethod
    def attention(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention over the cache, which already has the batch's own keys and values.

        `sinks` is a `constant` with a logit for each query head, which joins the softmax and has
        no value.
        """

    @abstractmethod
    def causal_conv(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, act_fn: ActFn
    ) -> CausalConv:
        """`weight` is [channels, kernel_size], and its last column multiplies the newest input."""

    @abstractmethod
    def gated_delta(self, spec: DeltaSpec, decay_rate: Tensor, dt_bias: Tensor) -> GatedDelta:
        """The gated delta rule (Yang et al., 2024). The weights are [value_heads].

        `qkv` has the query heads, the key heads and the value heads, and `gates` has every value
        head's `b` and then every `a`. With q and k scaled to unit length, each token computes:

            S = exp(-decay_rate * softplus(a + dt_bias)) * S
            S = S + outer(k, sigmoid(b) * (v - k @ S))
            output = q @ S / sqrt(key_size)
        """

    @abstractmethod
    def activation(self, activation: Activation) -> Operation: ...

    @abstractmethod
    def gate(self, act_fn: ActFn, gates: Tensor, x: Tensor) -> Tensor:
        """`act_fn(gates) * x`, where `gates` is as wide as `x`, or has one column."""

    @abstractmethod
    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """`x[:, start:stop]`."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts side by side."""

    @abstractmethod
    def add(self, left: Tensor, right: Tensor) -> Tensor: ...

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`."""

    @abstractmethod
    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of `x` whose logits are wanted."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every shard's `x`, which it may overwrite."""
        if self.group.size > 1:
            self.group.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every shard's `x` side by side. `widths` has the width of each."""
        return x if self.group.size == 1 else self.group.all_gather(x, widths)

    def finish_loading(self, specs: Sequence[AttentionSpec]) -> None:  # noqa: B027
        """Runs after the last weights, and may still change `block_size` and `description`.

        `specs` has every spec that `write_cache` and `attention` will be given.
        """

    @abstractmethod
    def cache_block_bytes(self, spec: CacheSpec) -> int: ...

    @abstractmethod
    def allocate_cache(self, spec: CacheSpec, num_blocks: int) -> Cache: ...

    def state_bytes(self, spec: StateSpec, ring_size: int) -> int:
        """One state and its ring. Both are float32, since a state's errors add up over time."""
        return 4 * (spec.state_values + ring_size * spec.input_values)

    @abstractmethod
    def allocate_states(self, spec: StateSpec, count: int, ring_size: int) -> Cache:
        """`ring_size` is the most tentative tokens that a span may have."""

    @abstractmethod
    def free_bytes(self) -> int:
        """Memory that the KV cache could still take."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for any work that is queued on a device, and raises what went wrong in it."""


class HostBackend(Backend):
    """A backend that computes on the CPU, for the CPU runner. `device.py` has its counterpart."""

    device_type = "cpu"
    preferred_step_milliseconds = 150

    def free_bytes(self) -> int:
        return host_memory.free_bytes(processes=self.group.info.local_world_size)

    def unsharded(self) -> Self:
        """A backend on the same threads, for a model that each shard computes whole."""
        backend = copy(self)
        backend.group = ALONE
        return backend

    @abstractmethod
    def compile(self, forward: BatchOperation, max_tokens: int, max_outputs: int) -> BatchOperation:
        """Returns a faster `forward`, whose float32 result is valid until the next call."""

    def to_host(self, x: Tensor, rows: HostRows) -> None:
        """A further output of a compiled pass, which copies `x` into the first of `rows`."""
        rows[: len(x)] = x.numpy()

    def eager(self, operation: StepOperation) -> EagerOperation:
        """`operation` for ordinary float32 tensors, to be called outside `compile`."""
        return lambda x, batch: operation(x, batch or Batch([], [], []))

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """The operations and caches that are made meanwhile are those of `--dtype float32`."""
        dtypes = self.dtype, self.kv_cache_dtype
        self.dtype, self.kv_cache_dtype = "float32", None
        try:
            yield
        finally:
            self.dtype, self.kv_cache_dtype = dtypes

    @abstractmethod
    def sample(self, logits: Logits, params: Sequence[SamplingParams]) -> list[tuple[int, float]]:
        """Each row's token and its log-probability, which is NaN if the row is no distribution.

        The rows are left as filtered, each up to a constant, with minus infinity for the tokens
        that were ruled out.
        """


@cache
def _warn_of_slow_path(device_type: str, encoding: str) -> None:
    logger.warning(
        f"No {device_type} kernel takes {encoding} weights, so they are dequantized to float32, "
        "which is slower and takes more memory"
    )
