"""Quantizing a block against calibration text.

The text runs through the original and through the quantized blocks side by side. Each matrix sees
the inputs that it will really get, and is fitted to the outputs of the original.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from text_generation_server.layers import Mlp, Step
from text_generation_server.quantize import awq
from text_generation_server.quantize.block_inputs import BlockInputs
from text_generation_server.quantize.fisher import ColumnFactor
from text_generation_server.quantize.formats.writer import Writer
from text_generation_server.quantize.gptq import round_gptq
from text_generation_server.quantize.hessian import Factor, Inputs, Moments
from text_generation_server.quantize.source import SourceModel
from text_generation_server.quantize.sublayers import (
    FloatLinear,
    FloatNorm,
    Head,
    MoeSublayer,
    Stage,
    Stream,
    Sublayer,
    Tensors,
)

_LEAST_SHARE = 0.02
"""Each expert gets at least this routing weight for some tokens, so that all have data."""


class Quantizer:
    """Each method returns the tensors to store, and gives its layers the dequantized weights."""

    def __init__(self, source: SourceModel, writer: Writer, damping: float) -> None:
        self._source, self._writer, self._damping = source, writer, damping

    def block(self, stages: Sequence[Stage], streams: BlockInputs) -> Tensors:
        """Quantizes a block, and advances both residual streams past it."""
        tensors: Tensors = {}
        for stage in stages:
            if isinstance(stage, Sublayer):
                tensors |= self._sublayer(stage, *streams)
            elif isinstance(stage, MoeSublayer):
                tensors |= self._moe(stage, *streams)
            else:
                for windows in streams:
                    windows[:] = map(stage, windows)
        return tensors

    def head(self, head: Head, streams: BlockInputs) -> Tensors:
        """The head is not scaled, since some readers use the embedding table for a tied head."""
        pairs = zip(streams.quantized, streams.original, strict=True)
        moments = Moments((head.norm(x.total), head.norm(exact.total)) for x, exact in pairs)
        return self._unscaled(head.linear, moments)

    def _sublayer(
        self, sublayer: Sublayer, original: list[Stream], quantized: list[Stream]
    ) -> Tensors:
        scaling, damping = self._writer.scaling, self._damping
        wanted = _Targets(sublayer)
        moments = _input_moments(sublayer.quantized_inputs[0], wanted.advance(original, quantized))
        inputs = awq.search_inputs(sublayer, moments.hessian, damping, scaling)
        output = awq.search_output(sublayer, wanted.energies, damping, scaling)
        norm_type = self._writer.dense_type(sublayer.norm.stored_type)
        moments.divide(awq.fold_inputs(sublayer, inputs.scales, norm_type))
        awq.fold_output(sublayer, output.scales, scaling)
        tensors = self._round(
            sublayer.quantized_inputs, moments.inputs, inputs.order, moments.toward_inputs
        )

        for index, inner in enumerate(sublayer.inner):
            seen = (sublayer.trace(x).inner[index].x for x in quantized)
            moments = _input_moments(
                inner.linear, zip(seen, wanted.inner_inputs[index], strict=True)
            )
            tensors |= self._unscaled(inner.linear, moments)

        mixed = [sublayer.mixed(sublayer.norm(x.visible), x.step) for x in quantized]
        windows = zip(mixed, wanted.targets, wanted.factors, strict=True)
        moments = Moments((x * factors, target * factors) for x, target, factors in windows)
        tensors |= self._round(
            [sublayer.output], moments.inputs, output.order, moments.toward_outputs
        )
        for index, x in enumerate(mixed):
            quantized[index] = sublayer.add(quantized[index], sublayer.output(x))
        return tensors | _folded_norm(sublayer.norm, norm_type) | _folded_inputs(sublayer)

    def _moe(self, moe: MoeSublayer, original: list[Stream], quantized: list[Stream]) -> Tensors:
        """Each expert is fitted to its own tokens. Their shared norm takes no scales."""
        original[:] = map(moe, original)
        windows = quantized[0].holding(torch.cat([x.visible for x in quantized]))
        normed, shares = moe.route(windows)
        linears = [linear for expert in moe.experts for linear in expert.inputs]
        order = awq.shared_order(linears, normed.square().sum(0), self._writer.scaling)
        stride = max(len(moe.experts) // moe.routing.top_k, 1)
        shares.abs_()[:, ::stride].clamp_(min=_LEAST_SHARE)
        tensors: Tensors = {}
        for expert, share in zip(moe.experts, shares, strict=True):
            x, weights = normed[share > 0], share[share > 0, None]
            tensors |= self._expert(expert, x, weights, order, windows.step)
        quantized[:] = map(moe, quantized)
        return tensors

    def _expert(
        self, expert: Sublayer, x: Tensor, shares: Tensor, order: Tensor, step: Step
    ) -> Tensors:
        scaling, mixed = self._writer.scaling, expert.mixed(x, step) * shares
        target = mixed @ expert.output.weight
        output = awq.search_output(expert, mixed.square().sum(0), self._damping, scaling)
        awq.fold_output(expert, output.scales, scaling)
        inputs = Inputs((x * shares).T @ (x * shares), len(x))
        tensors = self._round(expert.inputs, inputs, order, lambda weight, _: weight)
        mixed = expert.mixed(x, step) * shares
        moments = Moments(zip(mixed.chunk(2), target.chunk(2), strict=True))
        tensors |= self._round(
            [expert.output], moments.inputs, output.order, moments.toward_outputs
        )
        return tensors | _folded_inputs(expert)

    def _unscaled(self, linear: FloatLinear, moments: Moments) -> Tensors:
        order = awq.unscaled(linear, moments.hessian.diagonal(), self._writer.scaling).order
        return self._round([linear], moments.inputs, order, moments.toward_inputs)

    def _round(
        self,
        linears: list[FloatLinear],
        inputs: Inputs,
        order: Tensor,
        correct: Callable[[Tensor, Factor], Tensor],
    ) -> Tensors:
        writer = self._writer
        factorize = partial(Factor.of, inputs.hessian, order, self._damping, linears[0].module)
        # The correction has its own guard against overfitting, so only rounding takes the ridge.
        factor = factorize()
        weights = [correct(linear.weight, factor) for linear in linears]
        factor = factorize(factor.ridge(inputs.tokens))
        stored_order = order if writer.scaling.reorders_inputs else order.sort().values
        tensors: Tensors = {}
        for linear, weight in zip(linears, weights, strict=True):
            groups = writer.groups(self._source.projection(linear.module))
            columns = ColumnFactor.of(weight, linear.fisher)
            rounded = round_gptq(weight, factor, columns, stored_order, groups, writer.grid_type)
            linear.weight = rounded.dequantize()[stored_order.argsort()]
            tensors |= writer.tensors(linear.module, rounded, stored_order)
        return tensors


def _input_moments(linear: FloatLinear, windows: Iterable[tuple[Tensor, Tensor]]) -> Moments:
    """Each window has the matrix's inputs in the quantized model and in the original."""
    weighed = ((x, exact, linear.token_factors(exact)) for x, exact in windows)
    return Moments((x * factors, exact * factors) for x, exact, factors in weighed)


def _folded_norm(norm: FloatNorm, stored_type: torch.dtype) -> Tensors:
    tensors = {f"{norm.layer.name}.weight": norm.gain - norm.layer.offset}
    if norm.bias is not None:
        tensors[f"{norm.layer.name}.bias"] = norm.bias
    return {name: tensor.to("cpu", stored_type) for name, tensor in tensors.items()}


def _folded_inputs(sublayer: Sublayer) -> Tensors:
    """The other dense tensors into which scales may have been folded."""
    producer, layer = sublayer.inputs[-1], sublayer.layer
    dense = (linear for linear in sublayer.inputs if linear.stays_dense)
    tensors = {f"{linear.module}.weight": linear.weight.T for linear in dense}
    if producer.bias is not None:
        tensors[f"{producer.module}.bias"] = producer.bias
    if isinstance(layer, Mlp) and layer.act_scales and sublayer.act_scales is not None:
        tensors[layer.act_scales.name] = sublayer.act_scales
    return {name: tensor.to("cpu", torch.half) for name, tensor in tensors.items()}


class _Targets:
    """The outputs that a sublayer's output projection is fitted to, from the original model."""

    def __init__(self, sublayer: Sublayer) -> None:
        self._sublayer = sublayer
        self.targets: list[Tensor] = []
        self.factors: list[Tensor] = []
        self.inner_inputs: list[list[Tensor]] = [[] for _ in sublayer.inner]
        """For each matrix within the mix, its input in every window."""
        self.energies = torch.zeros_like(sublayer.output.weight[:, 0])

    def advance(
        self, original: list[Stream], quantized: list[Stream]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Advances the original stream, and yields each window's normed inputs in both models."""
        sublayer, bias = self._sublayer, self._sublayer.output.bias
        for index, x in enumerate(quantized):
            trace = sublayer.trace(original[index])
            original[index] = trace.result
            # A matrix that adds straight to the stream can also undo the stream's drift.
            target = trace.projected if sublayer.post_norm else trace.result.total - x.total
            self.targets.append(target if bias is None else target - bias)
            self.factors.append(factors := sublayer.output.token_factors(trace.mixed))
            self.energies += (trace.mixed * factors).square().sum((0, 1))
            for inputs, call in zip(self.inner_inputs, trace.inner, strict=True):
                inputs.append(call.x)
            yield sublayer.norm(x.visible), trace.normed
