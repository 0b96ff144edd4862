"""The backend of `quantize` and `evaluate`: the reference, over whole windows of text.

Activations are float32 [windows, positions, width], on the CPU or a GPU. All windows are at the
same positions, so a batch has one span.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.base import BatchOperation, Operation
from text_generation_server.backends.cache import Cache, CacheSpec
from text_generation_server.backends.reference import (
    ACT_FNS,
    ReferenceBackend,
    soft_cap,
    split_heads,
)
from text_generation_server.backends.specs import (
    Activation,
    AttentionSpec,
    Batch,
    LinearWeights,
    Qkv,
)
from text_generation_server.weights import DenseWeight, Weight


class WindowBackend(ReferenceBackend):
    """A cache block holds one window of `length` tokens. A pass from position 0 needs no cache."""

    fuses_matrices = False

    def __init__(self, device: torch.device, length: int) -> None:
        super().__init__()
        self.device, self.block_size = device, length

    def put(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.device).float()

    def embedding(self, table: Weight, scale: float, first_id: int | None = None) -> BatchOperation:
        embed = self._on_device(super().embedding(table, scale))
        return lambda batch: torch.unflatten(embed(batch), 0, (-1, _length(batch)))

    def position_embedding(self, table: DenseWeight) -> BatchOperation:
        return self._on_device(super().position_embedding(table))

    def cos_sin(self, inv_freq: Tensor, mscale: float = 1.0) -> BatchOperation:
        return self._on_device(super().cos_sin(inv_freq, mscale))

    def linear(self, weights: LinearWeights) -> Operation:
        """Dequantizes once, whereas the reference backend does so in every pass."""
        matrices = [each.dequantize().to(self.device).contiguous().T for each in weights.matrices]
        bias, widths = self.put(weights.bias), [len(matrix) for matrix in matrices]
        biases = [None] * len(widths) if bias is None else list(torch.split(bias, widths))
        pairs = list(zip(matrices, biases, strict=True))
        return lambda x: torch.cat([functional.linear(x, *pair) for pair in pairs], dim=-1)

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, is_layer_norm: bool
    ) -> Operation:
        return super().norm(weight.to(self.device), self.put(bias), epsilon, is_layer_norm)

    def qk_norm(
        self, spec: AttentionSpec, query_weight: Tensor, key_weight: Tensor, epsilon: float
    ) -> Operation:
        device = self.device
        return super().qk_norm(spec, query_weight.to(device), key_weight.to(device), epsilon)

    def activation(self, activation: Activation) -> Operation:
        """The gate is made contiguous, because torch's `gelu` rounds a strided one differently."""
        act_fn, factors = ACT_FNS[activation.act_fn], self.put(activation.factors)

        def activate(x: Tensor) -> Tensor:
            gate, *up = x.chunk(1 + activation.gated, dim=-1)
            y = act_fn(gate.contiguous()) * up[0] if up else act_fn(gate)
            return y if factors is None else y * factors

        return activate

    def allocate_cache(self, spec: CacheSpec, num_blocks: int) -> Cache:
        """[keys and values, windows, KV heads, positions, head size]."""
        heads, size = spec.attention.kv_heads, spec.attention.head_size
        return torch.empty((2, num_blocks, heads, self.block_size, size), device=self.device)

    def write_cache(self, spec: AttentionSpec, qkv: Qkv, cache: Cache, batch: Batch) -> Tensor:
        """Passes the keys and values on with the queries, for attention without a cache."""
        if cache is not None:
            (span,), (_, *new) = batch.spans, split_heads(spec, qkv.heads)
            cache[:, :, :, span.start : span.stop] = torch.stack(new).transpose(2, 3)
        return qkv.heads

    def attention(self, spec: AttentionSpec, queries: Tensor, cache: Cache, batch: Batch) -> Tensor:
        (span,) = batch.spans
        queries, keys, values = (heads.transpose(1, 2) for heads in split_heads(spec, queries))
        if cache is not None:
            keys, values = cache[:, :, :, : span.stop]
        if span.start == 0 and spec.soft_cap is None and span.stop <= (spec.window or span.stop):
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=spec.scale, enable_gqa=True
            )
        else:
            attended = _masked_attention(spec, queries, keys, values)
        return attended.transpose(1, 2).flatten(2)

    def _on_device(self, operation: Callable[[Batch], Tensor]) -> BatchOperation:
        return lambda batch: operation(batch).to(self.device)


def _length(batch: Batch) -> int:
    return batch.spans[0].stop - batch.spans[0].start


def _masked_attention(spec: AttentionSpec, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """All are [windows, heads, positions, size], and `queries` are the last positions."""
    count, length = queries.shape[2], keys.shape[2]
    grouped = queries.reshape(len(queries), spec.kv_heads, -1, spec.head_size)
    scores = soft_cap(grouped @ keys.mT * spec.scale, spec.soft_cap)
    scores = torch.unflatten(scores, 2, (-1, count))
    positions = torch.arange(length, device=keys.device)
    distances = positions[-count:, None] - positions
    hidden = (distances < 0) | (distances >= (spec.window or length))
    weights = scores.masked_fill(hidden, -math.inf).softmax(dim=-1)
    return (weights.flatten(2, 3) @ values).view(queries.shape)
