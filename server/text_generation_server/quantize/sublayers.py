"""The tree's residual branches with float32 weights that calibration can replace.

Every branch has one shape: a norm, some matrices, a mixing step and one more matrix. The mixing
step is the layer's own. Activations are [windows, positions, width], and weights [inputs, outputs].
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.base import Operation
from text_generation_server.backends.reference import normalize, route, soft_cap
from text_generation_server.backends.specs import RoutingSpec
from text_generation_server.layers import Norm, Step
from text_generation_server.layers.base import Forward
from text_generation_server.quantize import token_weights
from text_generation_server.quantize.chains import Chain
from text_generation_server.quantize.fisher import ColumnFactor, Fisher
from text_generation_server.quantize.gemm import matmul

Tensors = dict[str, Tensor]


@dataclass
class FloatLinear:
    module: str
    weight: Tensor
    bias: Tensor | None
    stays_dense: bool = False
    fisher: Fisher | None = None
    position_weights: Tensor | None = None
    """[positions]: how much a token counts in the Hessian, by its place in a window."""
    on_gradient: Callable[[Tensor, Tensor], None] | None = None
    """A backward pass calls this with each call's input and the gradient at its output."""

    def __call__(self, x: Tensor) -> Tensor:
        y = matmul(x, self.weight)
        if self.on_gradient:
            y.register_hook(partial(self.on_gradient, x.detach()))  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias

    @cached_property
    def column_costs(self) -> Tensor:
        """[outputs]: what a squared error costs in each column. Read it before folding scales."""
        return ColumnFactor.of(self.weight, self.fisher).costs

    def token_factors(self, x: Tensor) -> Tensor:
        """[positions, 1]: the roots of the token weights, for a window's original inputs."""
        assert self.position_weights is not None
        return token_weights.capped(x, self.position_weights).sqrt()[:, None]


class Call(NamedTuple):
    x: Tensor
    y: Tensor


@dataclass
class InnerLinear:
    """A matrix within the mixing step. It keeps its last call, which only the mix has seen."""

    linear: FloatLinear
    last_call: Call = field(init=False)

    def __call__(self, x: Tensor) -> Tensor:
        self.last_call = Call(x, self.linear(x))
        return self.last_call.y


@dataclass
class FloatNorm:
    layer: Norm
    gain: Tensor
    """The stored weight plus the layer's offset."""
    bias: Tensor | None
    stored_type: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return normalize(x, self.gain, self.bias, self.layer.epsilon, self.layer.is_layer_norm)


class Stream(NamedTuple):
    """The residual stream between two stages."""

    total: Tensor
    visible: Tensor
    """What the next sublayer reads: `total`, except between branches that run side by side."""
    step: Step
    """This holds what else the blocks pass on: per-layer embeddings, and shared keys and values."""

    def holding(self, total: Tensor) -> Stream:
        return Stream(total, total, self.step)


Stage = Callable[[Stream], Stream]
"""A part of a block: a `Sublayer`, an `MoeSublayer`, or something with no matrix to quantize."""
Blocks = Callable[[int], list[Stage]]
"""Reads the stages of the block with an index, and their measured gradients."""


class Trace(NamedTuple):
    normed: Tensor
    parts: list[Tensor]
    inner: list[Call]
    mixed: Tensor
    projected: Tensor
    result: Stream


@dataclass(kw_only=True)
class Branch:
    post_norm: Operation | None = None
    is_hidden_from_next: bool = False

    def add(self, x: Stream, output: Tensor) -> Stream:
        return self._advance(x, x.total + (self.post_norm(output) if self.post_norm else output))

    def _advance(self, x: Stream, total: Tensor) -> Stream:
        return x._replace(total=total) if self.is_hidden_from_next else x.holding(total)


@dataclass
class Sublayer(Branch):
    layer: Chain
    norm: FloatNorm
    inputs: list[FloatLinear]
    mix: Callable[[list[Tensor], Step], Tensor]
    output: FloatLinear
    inner: list[InnerLinear] = field(default_factory=list)
    act_scales: Tensor | None = None

    def __call__(self, x: Stream) -> Stream:
        return self.trace(x).result

    @property
    def quantized_inputs(self) -> list[FloatLinear]:
        return [linear for linear in self.inputs if not linear.stays_dense]

    @property
    def readers(self) -> list[list[FloatLinear]]:
        """The quantized matrices, by the input that they read."""
        return [self.quantized_inputs, *([each.linear] for each in self.inner), [self.output]]

    def mixed(self, normed: Tensor, step: Step) -> Tensor:
        return self._mix([linear(normed) for linear in self.inputs], step)

    def trace(self, x: Stream) -> Trace:
        normed = self.norm(x.visible)
        parts = [linear(normed) for linear in self.inputs]
        mixed = self._mix(parts, x.step)
        inner, projected = [each.last_call for each in self.inner], self.output(mixed)
        return Trace(normed, parts, inner, mixed, projected, self.add(x, projected))

    def _mix(self, parts: list[Tensor], step: Step) -> Tensor:
        mixed = self.mix(parts, step)
        return mixed if self.act_scales is None else mixed / self.act_scales


@dataclass
class MoeSublayer(Branch):
    """An MoE branch, whose experts share one norm."""

    norm: FloatNorm
    router: Forward
    """From the residual stream to the logits."""
    routing: RoutingSpec
    experts: list[Sublayer]
    """The routed experts, and then any shared one."""
    shared_gate: FloatLinear | None

    def __call__(self, x: Stream) -> Stream:
        normed, shares = self.route(x)
        total = torch.zeros_like(normed) if self.post_norm else x.total.flatten(0, 1).clone()
        for expert, share in zip(self.experts, shares, strict=True):
            rows = share.nonzero()[:, 0]
            total[rows] += share[rows, None] * expert.output(expert.mixed(normed[rows], x.step))
        total = total.view_as(x.total)
        return self.add(x, total) if self.post_norm else self._advance(x, total)

    def route(self, x: Stream) -> tuple[Tensor, Tensor]:
        """The normed tokens [tokens, hidden], and their routing weights [experts, tokens]."""
        normed = self.norm(x.visible).flatten(0, 1)
        logits = self.router(x.visible, x.step).flatten(0, 1)
        shares = normed.new_zeros(len(normed), len(self.experts))
        shares.scatter_(1, *route(self.routing, logits))
        shared = self.shared_gate(normed).sigmoid() if self.shared_gate else 1
        shares[:, logits.shape[1] :] = shared
        return normed, shares.T


@dataclass
class Head:
    norm: FloatNorm
    linear: FloatLinear
    cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        return soft_cap(self.linear(self.norm(x)), self.cap)
