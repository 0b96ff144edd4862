"""The backend of `quantize` and `evaluate`: the reference, over whole windows of text.

Activations are float32 [windows, positions, width], on the CPU or a GPU. All windows are at the
same positions, so a batch has one span.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.base import BatchOperation, CausalConv, GatedDelta, Operation
from text_generation_server.backends.cache import Cache, CacheSpec
from text_generation_server.backends.reference import (
    ACT_FNS,
    ReferenceBackend,
    soft_cap,
    split_heads,
)
from text_generation_server.backends.reference_recurrent import Rule, convolve
from text_generation_server.backends.specs import (
    ActFn,
    Activation,
    AttentionSpec,
    Batch,
    ConvSpec,
    DeltaSpec,
    LinearWeights,
    Qkv,
    StateSpec,
)
from text_generation_server.quantize.delta_rule import chunked_delta_rule
from text_generation_server.quantize.gemm import matmul
from text_generation_server.weights import DenseWeight, Weight


@dataclass
class WindowCache:
    """What one layer keeps of some windows, or None before its first pass.

    Attention keeps [keys and values, windows, KV heads, positions, head size], and a recurrent
    layer [windows, state].
    """

    values: Tensor | None = None


class WindowBackend(ReferenceBackend):
    """A cache block holds one window of `length` tokens. A pass from position 0 needs no cache."""

    fuses_matrices = False

    def __init__(self, device: torch.device, length: int) -> None:
        super().__init__()
        self.device, self.block_size = device, length

    def put(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.constant(tensor)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device).float()

    def embedding(self, table: Weight, scale: float, first_id: int | None = None) -> BatchOperation:
        embed = self._on_device(super().embedding(table, scale))
        return lambda batch: torch.unflatten(embed(batch), 0, (-1, _length(batch)))

    def position_embedding(self, table: DenseWeight) -> BatchOperation:
        return self._on_device(super().position_embedding(table))

    def cos_sin(self, inv_freq: Tensor, mscale: float = 1.0) -> BatchOperation:
        return self._on_device(super().cos_sin(inv_freq, mscale))

    def linear(self, weights: LinearWeights) -> Operation:
        """Dequantizes once, whereas the reference backend does so in every pass."""
        matrices = [each.dequantize().to(self.device).contiguous() for each in weights.matrices]
        bias = self.put(weights.bias)

        def linear(x: Tensor) -> Tensor:
            y = torch.cat([matmul(x, matrix) for matrix in matrices], dim=-1)
            return y if bias is None else y + bias

        return linear

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
    ) -> Operation:
        return super().norm(weight.to(self.device), self.put(bias), epsilon, is_layer_norm)

    def qk_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        device = self.device
        return super().qk_norm(spec, query_weight.to(device), key_weight.to(device), epsilon)

    def head_norm(self, weights: Tensor, epsilon: float) -> Operation:
        return super().head_norm(self.constant(weights), epsilon)

    def head_linear(self, weights: Tensor, passed: int = 0) -> Operation:
        return super().head_linear(self.constant(weights), passed)

    def activation(self, activation: Activation) -> Operation:
        """The gate is made contiguous, because torch's `gelu` rounds a strided one differently."""
        act_fn, factors = ACT_FNS[activation.act_fn], self.put(activation.factors)
        if activation.limit is not None or activation.act_fn == "swiglu_oai":
            return super().activation(activation._replace(factors=factors))

        def activate(x: Tensor) -> Tensor:
            gate, *up = x.chunk(1 + activation.gated, dim=-1)
            y = act_fn(gate.contiguous()) * up[0] if up else act_fn(gate)
            return y if factors is None else y * factors

        return activate

    def allocate_cache(self, spec: CacheSpec, num_blocks: int) -> Cache:
        attention = spec.attention
        parts = 1 if attention.latent_size else 2
        shape = (parts, num_blocks, attention.kv_heads, self.block_size, attention.head_size)
        return WindowCache(torch.empty(shape, device=self.device))

    def allocate_states(self, spec: StateSpec, count: int, ring_size: int) -> Cache:
        return WindowCache()

    def rope_queries(self, spec: AttentionSpec, queries: Tensor, cos_sin: Tensor) -> Tensor:
        return super().rope_queries(spec, queries, cos_sin).flatten(-2)

    def write_cache(self, spec: AttentionSpec, qkv: Qkv, cache: Cache, batch: Batch) -> Tensor:
        """Passes the keys and values on with the queries, for attention without a cache."""
        if cache is not None:
            (span,), (_, keys, values) = batch.spans, split_heads(spec, qkv.heads)
            new = torch.stack([keys] if spec.latent_size else [keys, values]).transpose(2, 3)
            if _length(batch) == self.block_size:  # Not in place, so that gradients pass through.
                cache.values = new.contiguous()
            else:
                cache.values[:, :, :, span.start : span.stop] = new
        return qkv.heads

    def attention(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (span,) = batch.spans
        queries, keys, values = (heads.transpose(1, 2) for heads in split_heads(spec, queries))
        if cache is not None:
            stored = cache.values[:, :, :, : span.stop]
            keys, values = stored[0], stored[-1]
        if spec.latent_size:
            values = keys[..., -spec.latent_size :]
        if spec.temperature:
            periods = torch.arange(span.start, span.stop).to(self.device) // spec.temperature.period
            queries = queries * (1 + spec.temperature.beta * periods.log1p())[:, None]
        is_plain = spec.soft_cap is None and sinks is None and not spec.latent_size
        if is_plain and span.start == 0 and span.stop <= (spec.window or span.stop):
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=spec.scale, enable_gqa=True
            )
        else:
            attended = _masked_attention(spec, queries, keys, values, sinks)
        return attended.transpose(1, 2).flatten(2)

    def causal_conv(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, act_fn: ActFn
    ) -> CausalConv:
        rule = partial(convolve, self.constant(weight), self.put(bias))
        return lambda x, cache, _: ACT_FNS[act_fn](_advance(rule, spec, x, cache))

    def gated_delta(self, spec: DeltaSpec, decay_rate: Tensor, dt_bias: Tensor) -> GatedDelta:
        rule = partial(chunked_delta_rule, spec, self.constant(decay_rate), self.constant(dt_bias))
        return lambda qkv, gates, cache, _: _advance(rule, spec, self.concat([qkv, gates]), cache)

    def _on_device(self, operation: Callable[[Batch], Tensor]) -> BatchOperation:
        return lambda batch: operation(batch).to(self.device)


def _length(batch: Batch) -> int:
    return batch.spans[0].stop - batch.spans[0].start


def _advance(rule: Rule, spec: StateSpec, x: Tensor, cache: WindowCache | None) -> Tensor:
    cache = cache or WindowCache()
    state = x.new_zeros(len(x), spec.state_values) if cache.values is None else cache.values
    output, cache.values = rule(state, x)
    return output


def _masked_attention(
    spec: AttentionSpec, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
) -> Tensor:
    """All are [windows, heads, positions, size], and `queries` are the last positions."""
    count, length = queries.shape[2], keys.shape[2]
    grouped = queries.reshape(len(queries), spec.kv_heads, -1, spec.head_size)
    scores = soft_cap(grouped @ keys.mT * spec.scale, spec.soft_cap)
    scores = torch.unflatten(scores, 2, (-1, count))
    positions = torch.arange(length, device=keys.device)
    distances = positions[-count:, None] - positions
    hidden = (distances < 0) | (distances >= (spec.window or length))
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        sinks = sinks.view(spec.kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(dim=-1)[..., :length]
    return (weights.flatten(2, 3) @ values).view(*queries.shape[:-1], -1)
