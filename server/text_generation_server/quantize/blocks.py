"""A decoder block in plain float32 torch, open at every matrix and differentiable.

Attention and the MLP have one shape: a norm, some matrices, a mixing step and one more matrix.
Activations are [windows, positions, width], and weights are [inputs, outputs].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.base import AttentionSpec, Operation
from text_generation_server.backends.reference import rotate, route


@dataclass
class Linear:
    module: str
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.T, self.bias)


@dataclass
class Norm:
    module: str
    gain: Tensor
    """The stored weight plus `offset`."""
    bias: Tensor | None
    """Only LayerNorm has one."""
    epsilon: float
    offset: float
    stored_type: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return functional.layer_norm(x, self.gain.shape, self.gain, self.bias, self.epsilon)
        return functional.rms_norm(x, self.gain.shape, self.gain, self.epsilon)


class KvCache:
    """One layer's keys and values, for windows that grow in step."""

    def __init__(self, spec: AttentionSpec, windows: int, length: int, device: torch.device):
        shape = (2, windows, spec.kv_heads, length, spec.head_size)
        self._keys, self._values = torch.empty(shape, device=device)
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new = slice(self.length, self.length + keys.shape[2])
        self._keys[:, :, new], self._values[:, :, new] = keys, values
        self.length = new.stop
        return self._keys[:, :, : new.stop], self._values[:, :, : new.stop]


@dataclass
class Attention:
    spec: AttentionSpec
    angles: Tensor
    cache: KvCache | None = None
    head_norms: tuple[Norm, Norm] | None = None
    """For the queries and the keys."""

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        """`parts` are queries, keys and values, or one tensor with all three for each head."""
        spec = self.spec
        if len(parts) == 1:
            heads = torch.unflatten(parts[0], -1, (-1, 3, spec.head_size)).unbind(-2)
        else:
            heads = tuple(torch.unflatten(part, -1, (-1, spec.head_size)) for part in parts)
        if self.head_norms:
            heads = (self.head_norms[0](heads[0]), self.head_norms[1](heads[1]), heads[2])
        start = self.cache.length if self.cache else 0
        stop = start + parts[0].shape[1]
        queries, keys = (
            rotate(each, self.angles[start:stop]).transpose(1, 2) for each in heads[:2]
        )
        values = heads[2].transpose(1, 2)
        if self.cache:
            keys, values = self.cache.extend(keys, values)
        if start == 0 and spec.soft_cap is None and stop <= (spec.window or stop):
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=spec.scale, enable_gqa=True
            )
        else:
            attended = self._attend(queries, keys, values)
        return attended.transpose(1, 2).flatten(2)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [windows, heads, positions, size], and `queries` are the last positions."""
        spec, count, length = self.spec, queries.shape[2], keys.shape[2]
        grouped = queries.reshape(len(queries), spec.kv_heads, -1, spec.head_size)
        scores = soft_cap(grouped @ keys.mT * spec.scale, spec.soft_cap)
        scores = torch.unflatten(scores, 2, (-1, count))
        positions = torch.arange(length, device=keys.device)
        distances = positions[-count:, None] - positions
        hidden = (distances < 0) | (distances >= (spec.window or length))
        weights = scores.masked_fill(hidden, -math.inf).softmax(dim=-1)
        return (weights.flatten(2, 3) @ values).view(queries.shape)


@dataclass
class Activation:
    function: Operation
    divisors: Tensor | None = None

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        """`parts` are the gate and up projections, or the latter alone."""
        x = self.function(parts[0])
        if len(parts) == 2:
            x = x * parts[1]
        return x if self.divisors is None else x / self.divisors


class Residual(NamedTuple):
    """The residual stream between two sublayers."""

    total: Tensor
    visible: Tensor
    """What the next sublayer reads: `total`, except halfway through a parallel block."""


class Trace(NamedTuple):
    normed: Tensor
    parts: list[Tensor]
    mixed: Tensor
    projected: Tensor
    result: Residual


@dataclass
class Sublayer:
    norm: Norm
    inputs: list[Linear]
    mix: Attention | Activation
    output: Linear
    output_norm: Norm | None
    is_hidden_from_next: bool = False

    def __call__(self, x: Residual) -> Residual:
        return self.add(x, self.output(self.mixed(self.norm(x.visible))))

    def mixed(self, normed: Tensor) -> Tensor:
        return self.mix([linear(normed) for linear in self.inputs])

    def add(self, x: Residual, projected: Tensor) -> Residual:
        total = x.total + (self.output_norm(projected) if self.output_norm else projected)
        return Residual(total, x.visible if self.is_hidden_from_next else total)

    def trace(self, x: Residual) -> Trace:
        normed = self.norm(x.visible)
        parts = [linear(normed) for linear in self.inputs]
        mixed = self.mix(parts)
        projected = self.output(mixed)
        return Trace(normed, parts, mixed, projected, self.add(x, projected))


@dataclass
class Mixture:
    """MLPs that share a norm, and of which each token takes a few."""

    router: Linear
    experts: list[Sublayer]
    chosen: int
    renormalize: bool

    def __call__(self, x: Residual) -> Residual:
        normed, shares = self.route(x.visible)
        total = x.total.flatten(0, 1).clone()
        for expert, share in zip(self.experts, shares, strict=True):
            rows = share.nonzero()[:, 0]
            total[rows] += share[rows, None] * expert.output(expert.mixed(normed[rows]))
        return Residual(total.view_as(x.total), total.view_as(x.total))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normed tokens [tokens, hidden], and the experts' shares in them [experts, tokens]."""
        normed = self.experts[0].norm(x).flatten(0, 1)
        logits = self.router(normed)
        choices, weights = route(logits, self.chosen, self.renormalize)
        return normed, torch.zeros_like(logits).scatter(1, choices, weights).T


class Block(NamedTuple):
    attention: Sublayer
    mlp: Sublayer | Mixture

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.attention(Residual(x, x))).total

    def by_window(self, x: Tensor) -> Tensor:
        """The same, with the intermediate values of only one window at a time."""
        return torch.cat([self(window) for window in torch.split(x, 1)])


@dataclass
class Head:
    norm: Norm
    linear: Linear
    cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        return soft_cap(self.linear(self.norm(x)), self.cap)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x
