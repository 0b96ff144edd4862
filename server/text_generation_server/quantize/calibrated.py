"""Quantizing a block against calibration text.

The text runs through the original and through the quantized blocks side by side. Each matrix sees
the inputs that it will really get, and aims at the outputs of the original.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.quantize import scaling
from text_generation_server.quantize.blocks import (
    Activation,
    Block,
    Head,
    Linear,
    Mixture,
    Residual,
    Sublayer,
    Trace,
)
from text_generation_server.quantize.feedback import round_with_feedback
from text_generation_server.quantize.formats.writer import Writer
from text_generation_server.quantize.hessian import Factor, Moments, token_weights
from text_generation_server.quantize.source import SourceModel

Tensors = dict[str, Tensor]

_LEAST_SHARE = 0.02
"""What an expert is taken to have of some tokens that went elsewhere, in case none came to it."""


class Streams(NamedTuple):
    """The inputs of the next block, [windows, positions, hidden], in both models."""

    original: Tensor
    quantized: Tensor


class Quantizer:
    """Its methods return the tensors to store, and leave their blocks as those will be read."""

    def __init__(self, source: SourceModel, writer: Writer, damping: float) -> None:
        self._source, self._writer, self._damping = source, writer, damping

    def block(self, block: Block, streams: Streams) -> tuple[Tensors, Streams]:
        original, quantized = ([Residual(x, x) for x in torch.split(each, 1)] for each in streams)
        tensors: Tensors = {}
        for sublayer in block:
            if isinstance(sublayer, Mixture):
                tensors |= self._mixture(sublayer, original, quantized)
            else:
                tensors |= self._sublayer(sublayer, original, quantized)
        return tensors, Streams(*(torch.cat([x.total for x in xs]) for xs in (original, quantized)))

    def head(self, head: Head, streams: Streams) -> Tensors:
        """It is not scaled: where the config says tied, some readers use the embedding table."""
        pairs = zip(streams.quantized, streams.original, strict=True)
        moments = Moments((head.norm(x), head.norm(exact)) for x, exact in pairs)
        order = scaling.importance_order(head.linear.weight, moments.hessian.diagonal())
        return self._round([head.linear], moments.hessian, order, moments.toward_inputs)

    def _sublayer(
        self, sublayer: Sublayer, original: list[Residual], quantized: list[Residual]
    ) -> Tensors:
        """Also moves both streams past the sublayer."""
        layout, damping = self._writer.layout, self._damping
        aims = _Aims(sublayer)
        moments = Moments(aims.advance(original, quantized))
        inputs = scaling.plan_inputs(sublayer, moments.hessian, damping, layout)
        output = scaling.plan_output(sublayer, aims.energies, damping, layout)
        norm_type = self._writer.dense_type(sublayer.norm.stored_type)
        moments.divide(scaling.fold_inputs(sublayer, inputs.scales, norm_type))
        scaling.fold_output(sublayer, output.scales, layout)
        tensors = self._round(sublayer.inputs, moments.hessian, inputs.order, moments.toward_inputs)

        mixed = [sublayer.mixed(sublayer.norm(x.visible)) for x in quantized]
        windows = zip(mixed, aims.targets, aims.weights, strict=True)
        moments = Moments((x * weights, target * weights) for x, target, weights in windows)
        tensors |= self._round(
            [sublayer.output], moments.hessian, output.order, moments.toward_outputs
        )
        for index, x in enumerate(mixed):
            quantized[index] = sublayer.add(quantized[index], sublayer.output(x))
        return tensors | self._folded(sublayer, norm_type)

    def _mixture(
        self, mixture: Mixture, original: list[Residual], quantized: list[Residual]
    ) -> Tensors:
        """Each expert is fitted to its own tokens. Their shared norm takes no scales."""
        original[:] = map(mixture, original)
        normed, shares = mixture.route(torch.cat([x.visible for x in quantized]))
        linears = [linear for expert in mixture.experts for linear in expert.inputs]
        order = scaling.shared_order(linears, normed.square().sum(0))
        stride = max(len(mixture.experts) // mixture.chosen, 1)
        shares[:, ::stride].clamp_(min=_LEAST_SHARE)
        tensors: Tensors = {}
        for expert, share in zip(mixture.experts, shares, strict=True):
            tensors |= self._expert(expert, normed[share > 0], share[share > 0, None], order)
        quantized[:] = map(mixture, quantized)
        return tensors

    def _expert(self, expert: Sublayer, x: Tensor, shares: Tensor, order: Tensor) -> Tensors:
        layout, mixed = self._writer.layout, expert.mixed(x) * shares
        target = mixed @ expert.output.weight
        output = scaling.plan_output(expert, mixed.square().sum(0), self._damping, layout)
        scaling.fold_output(expert, output.scales, layout)
        hessian = (x * shares).T @ (x * shares)
        tensors = self._round(expert.inputs, hessian, order, lambda weight, _: weight)
        moments = Moments(zip((expert.mixed(x) * shares).chunk(2), target.chunk(2), strict=True))
        tensors |= self._round(
            [expert.output], moments.hessian, output.order, moments.toward_outputs
        )
        return tensors

    def _round(
        self,
        linears: list[Linear],
        hessian: Tensor,
        order: Tensor,
        correct: Callable[[Tensor, Factor], Tensor],
    ) -> Tensors:
        writer = self._writer
        factor = Factor.of(hessian, order, self._damping, linears[0].module)
        stored_order = order if writer.layout.reorders_inputs else order.sort().values
        tensors: Tensors = {}
        for linear in linears:
            projection = self._source.projection(linear.module)
            groups, weight = writer.groups(projection), correct(linear.weight, factor)
            rounded = round_with_feedback(weight, factor, stored_order, groups, writer.fit)
            linear.weight = rounded.dequantize(groups)[stored_order.argsort()]
            tensors |= writer.tensors(projection, rounded, stored_order)
        return tensors

    def _folded(self, sublayer: Sublayer, norm_type: torch.dtype) -> Tensors:
        """The dense tensors that have taken up scales."""
        norm, producer, mix = sublayer.norm, sublayer.inputs[-1], sublayer.mix
        tensors = {f"{norm.module}.weight": (norm.gain - norm.offset).to(norm_type)}
        if norm.bias is not None:
            tensors[f"{norm.module}.bias"] = norm.bias.to(norm_type)
        if producer.bias is not None:
            tensors[f"{producer.module}.bias"] = producer.bias.half()
        if isinstance(mix, Activation) and mix.divisors is not None:
            layer = self._source.projection(producer.module).layer
            name = self._source.model.divisors_name(layer)
            assert name is not None
            tensors[name] = mix.divisors.half()
        return {name: tensor.cpu() for name, tensor in tensors.items()}


class _Aims:
    """What a sublayer's last matrix should do, as the original model shows."""

    def __init__(self, sublayer: Sublayer) -> None:
        self._sublayer = sublayer
        self.targets: list[Tensor] = []
        self.weights: list[Tensor] = []
        self.energies = torch.zeros_like(sublayer.output.weight[:, 0])

    def advance(
        self, original: list[Residual], quantized: list[Residual]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Moves the original on, and yields each window's normed inputs in both models."""
        sublayer, bias = self._sublayer, self._sublayer.output.bias
        for index, x in enumerate(quantized):
            trace = sublayer.trace(original[index])
            original[index] = trace.result
            # A matrix that adds straight to the stream can also undo the stream's drift.
            target = trace.projected if sublayer.output_norm else trace.result.total - x.total
            self.targets.append(target if bias is None else target - bias)
            self.weights.append(weights := output_weights(sublayer, trace))
            self.energies += (trace.mixed * weights).square().sum((0, 1))
            yield sublayer.norm(x.visible), trace.normed


def output_weights(sublayer: Sublayer, trace: Trace) -> Tensor:
    return token_weights(
        trace.mixed, trace.projected if sublayer.output_norm else trace.result.total
    )
