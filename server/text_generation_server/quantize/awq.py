"""Activation-aware scaling, as in AWQ: `x @ W` is `(x / s) @ (s * W)`, but rounds differently.

A row that is scaled up is rounded more finely, at the price of a wider range for its group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.checkpoint.formats.schemes import Grouping
from text_generation_server.layers import Attention, Mlp
from text_generation_server.quantize.hessian import Factor
from text_generation_server.quantize.sublayers import FloatLinear, Sublayer

_POWER = 8
"""A group's range is modelled as this norm of its weights, which unlike a maximum is smooth."""
_ITERATIONS = 4
_LIMIT = 8.0
"""Keeps scaled weights and activations well inside float16."""
_TINY = 1e-30


class ScalingOptions(NamedTuple):
    """The properties of a format that the search for scales depends on."""

    grouping: Grouping
    reorders_inputs: bool
    stores_act_scales: bool
    """Whether the format can store divisors for an ungated activation's output."""
    takes_scales: bool = True


class ScaledOrder(NamedTuple):
    order: Tensor
    """The inputs, from the most important to the least."""
    scales: Tensor


def shared_order(
    linears: Sequence[FloatLinear], energies: Tensor, scaling: ScalingOptions
) -> Tensor:
    """One importance order for all of an MoE's experts, which are too many to concatenate."""
    shares = (each.weight.square().sum(1) for each in linears)
    total = sum((share / (share.sum() + _TINY) for share in shares), torch.zeros_like(energies))
    return _order(energies * total, scaling)


def search_inputs(
    sublayer: Sublayer, hessian: Tensor, damping: float, scaling: ScalingOptions
) -> ScaledOrder:
    """Chooses the order and scales for the matrices that read the sublayer's norm."""
    weight = _side_by_side(sublayer.quantized_inputs)
    order = importance_order(weight, hessian.diagonal(), scaling)
    costs = Factor.of(hessian, order, damping, sublayer.inputs[0].module).costs[order.argsort()]
    own = torch.arange(len(order), device=order.device)
    return ScaledOrder(order, _search(weight, costs, order, own, scaling))


def search_output(
    sublayer: Sublayer, energies: Tensor, damping: float, scaling: ScalingOptions
) -> ScaledOrder:
    """Does the same for the output projection, whose inputs have the mean squares `energies`."""
    weight = _side_by_side([sublayer.output])
    order = importance_order(weight, energies, scaling)
    sources = _sources(sublayer, scaling)
    if sources is None:
        return ScaledOrder(order, torch.ones_like(energies))
    return ScaledOrder(
        order, _search(weight, energies + damping * energies.mean(), order, sources, scaling)
    )


def unscaled(linear: FloatLinear, energies: Tensor, scaling: ScalingOptions) -> ScaledOrder:
    """The order for a matrix that takes no scales."""
    # The head is the largest matrix and has no Fisher matrix, so this spares it two copies.
    weight = _side_by_side([linear]) if linear.fisher else linear.weight
    return ScaledOrder(importance_order(weight, energies, scaling), torch.ones_like(energies))


def importance_order(weight: Tensor, energies: Tensor, scaling: ScalingOptions) -> Tensor:
    """Ranks the inputs by how much each adds to the outputs, which scaling does not change."""
    return _order(energies * weight.square().sum(1), scaling)


def _order(importance: Tensor, scaling: ScalingOptions) -> Tensor:
    """Where groups stay in place, they are ranked as wholes, and the rows within each."""
    order = importance.argsort(descending=True, stable=True)
    if scaling.reorders_inputs:
        return order
    rows = scaling.grouping.rows(len(importance))
    totals = torch.stack([group.sum() for group in torch.split(importance, rows)])
    ranks = totals.argsort(descending=True, stable=True).argsort()
    return order[ranks[order // rows].argsort(stable=True)]


def fold_inputs(sublayer: Sublayer, scales: Tensor, stored_type: torch.dtype) -> Tensor:
    """Divides the norm by about `scales`, and multiplies the rows. Returns the scales as applied.

    The norm's weight is rounded to `stored_type` first, so that storing it loses nothing.
    """
    norm = sublayer.norm
    gain = (norm.gain / scales - norm.layer.offset).to(stored_type).float() + norm.layer.offset
    applied = norm.gain / gain
    usable = (applied / scales - 1).abs() < 0.5  # False for a gain at or near zero.
    applied = torch.where(usable, applied, 1)
    norm.gain = torch.where(usable, gain, norm.gain)
    if norm.bias is not None:
        norm.bias = norm.bias / applied
    for linear in sublayer.inputs:
        linear.weight = linear.weight * applied[:, None]
    return applied


def fold_output(sublayer: Sublayer, scales: Tensor, scaling: ScalingOptions) -> None:
    """Multiplies the output projection's rows by `scales`, and divides its inputs' producer."""
    sources = _sources(sublayer, scaling)
    if sources is None:
        return
    if len(sublayer.inputs) == 1:
        sublayer.act_scales = scales = scales.half().float()
    else:
        producer = sublayer.inputs[-1]
        divisors = scales.new_empty(producer.weight.shape[1]).index_copy_(0, sources, scales)
        producer.weight = producer.weight / divisors
        producer.fisher = producer.fisher and producer.fisher.divided(divisors)
        if producer.bias is not None:
            producer.bias = producer.bias / divisors
    sublayer.output.weight = sublayer.output.weight * scales[:, None]


def _sources(sublayer: Sublayer, scaling: ScalingOptions) -> Tensor | None:
    """For each input of the output projection, the column of V or up that can take its scale.

    The input must be proportional to that column. None where no such column is known.
    """
    weight, layer = sublayer.output.weight, sublayer.layer
    own = torch.arange(len(weight), device=weight.device)
    if isinstance(layer, Mlp):
        if layer.limit is not None or layer.act_fn == "swiglu_oai":  # Up is clamped or shifted.
            return None
        return own if layer.is_gated or (layer.act_scales and scaling.stores_act_scales) else None
    # Attention's subclasses norm or share their values, and one matrix interleaves V with Q and K.
    if type(layer) is not Attention or len(layer.in_proj) == 1:
        return None
    size, sharing = layer.spec.head_size, layer.spec.query_heads // layer.spec.kv_heads
    return own // (size * sharing) * size + own % size


def _side_by_side(linears: Sequence[FloatLinear]) -> Tensor:
    """Concatenates the matrices, with each column scaled by how much an error in it matters."""
    weight = torch.cat([each.weight for each in linears], dim=1)
    costs = torch.cat([each.column_costs for each in linears])
    # The addend stands in for the gradients of an expert that no token has reached.
    return weight * (costs / (costs.mean() + _TINY) + 1e-6).sqrt()


def _search(
    weight: Tensor, costs: Tensor, order: Tensor, sources: Tensor, scaling: ScalingOptions
) -> Tensor:
    """Minimizes the expected loss: over groups, the squared ranges times the rows' costs.

    Each iteration balances, for every scale, how much it widens the ranges against how much it
    lowers the costs. Inputs with the same source share a scale.
    """
    if not scaling.takes_scales:
        return torch.ones_like(costs)
    count = len(weight)
    rows = scaling.grouping.rows(count)
    stored = order if scaling.reorders_inputs else torch.arange(count, device=order.device)
    places, by_source = stored.argsort(), sources.argsort(stable=True)
    distinct = int(sources.max()) + 1

    def grouped(x: Tensor) -> Tensor:
        return functional.pad(x[stored], (0, 0, 0, -count % rows)).reshape(-1, rows, x.shape[1])

    def per_source(x: Tensor) -> Tensor:
        return x.flatten()[places][by_source].view(distinct, -1).sum(1)[sources] + _TINY

    powers = grouped(weight / (weight.square().mean().sqrt() + _TINY)).square() ** (_POWER // 2)
    costs = costs / (costs.mean() + _TINY)
    scales = torch.ones_like(costs)
    for _ in range(_ITERATIONS):
        boosts, row_costs = (
            grouped(scales[:, None] ** _POWER),
            grouped((costs / scales**2)[:, None]),
        )
        sums = boosts.mT @ powers + 1e-12  # [groups, 1, outputs]
        ranges = sums ** (2 / _POWER)
        widening = boosts * (powers @ (ranges / sums).mT) * row_costs.sum(1, keepdim=True)
        saving = row_costs * ranges.sum(2, keepdim=True)
        scales *= (per_source(saving) / per_source(widening)) ** (1 / (_POWER + 2))
        scales.clamp_(1 / _LIMIT, _LIMIT)
    return scales
