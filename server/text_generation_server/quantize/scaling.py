"""Activation-aware scaling, as in AWQ: `x @ W` is `(x / s) @ (s * W)`, but rounds differently.

A row that is scaled up is rounded more finely, at the price of a wider range for its group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.checkpoint.formats.grouping import Grouping
from text_generation_server.quantize.blocks import Activation, Attention, Linear, Sublayer
from text_generation_server.quantize.hessian import Factor

_POWER = 8
"""A group's range is modelled as this norm of its weights, which unlike a maximum is smooth."""
_ITERATIONS = 4
_LIMIT = 8.0
"""Keeps scaled weights and activations well inside float16."""
_TINY = 1e-30


class Layout(NamedTuple):
    """What the search must know about the format."""

    grouping: Grouping
    reorders_inputs: bool
    stores_divisors: bool
    """Whether scales can follow an activation that cannot absorb them."""
    takes_scales: bool = True


class Plan(NamedTuple):
    order: Tensor
    """The inputs by falling importance."""
    scales: Tensor


def shared_order(linears: Sequence[Linear], energies: Tensor) -> Tensor:
    """For more matrices than should be put side by side."""
    shares = (each.weight.square().sum(1) for each in linears)
    total = sum((share / (share.sum() + _TINY) for share in shares), torch.zeros_like(energies))
    return (energies * total).argsort(descending=True, stable=True)


def plan_inputs(sublayer: Sublayer, hessian: Tensor, damping: float, layout: Layout) -> Plan:
    """For the matrices that read the sublayer's norm."""
    weight = _side_by_side(sublayer.inputs)
    order = importance_order(weight, hessian.diagonal())
    costs = Factor.of(hessian, order, damping, sublayer.inputs[0].module).costs[order.argsort()]
    own = torch.arange(len(order), device=order.device)
    return Plan(order, _search(weight, costs, order, own, layout))


def plan_output(sublayer: Sublayer, energies: Tensor, damping: float, layout: Layout) -> Plan:
    """For the sublayer's last matrix, whose inputs have the mean squares `energies`."""
    weight = _side_by_side([sublayer.output])
    order = importance_order(weight, energies)
    sources = _sources(sublayer, layout)
    if sources is None:
        return Plan(order, torch.ones_like(energies))
    return Plan(
        order, _search(weight, energies + damping * energies.mean(), order, sources, layout)
    )


def importance_order(weight: Tensor, energies: Tensor) -> Tensor:
    """By the size of what each input adds to the outputs, which scaling does not change."""
    return (energies * weight.square().sum(1)).argsort(descending=True, stable=True)


def fold_inputs(sublayer: Sublayer, scales: Tensor, stored_type: torch.dtype) -> Tensor:
    """Divides the norm by about `scales`, and multiplies the rows. Returns the scales as applied.

    The norm's weight is rounded to `stored_type` first, so that storing it loses nothing.
    """
    norm = sublayer.norm
    gain = (norm.gain / scales - norm.offset).to(stored_type).float() + norm.offset
    applied = norm.gain / gain
    usable = (applied / scales - 1).abs() < 0.5  # Not so for a gain at or near zero.
    applied = torch.where(usable, applied, 1)
    norm.gain = torch.where(usable, gain, norm.gain)
    if norm.bias is not None:
        norm.bias = norm.bias / applied
    for linear in sublayer.inputs:
        linear.weight = linear.weight * applied[:, None]
    return applied


def fold_output(sublayer: Sublayer, scales: Tensor, layout: Layout) -> None:
    """Multiplies the last matrix's rows by `scales`, and divides what produces its inputs."""
    sources = _sources(sublayer, layout)
    if sources is None:
        return
    if isinstance(sublayer.mix, Activation) and len(sublayer.inputs) == 1:
        sublayer.mix.divisors = scales = scales.half().float()
    else:
        producer = sublayer.inputs[-1]
        divisors = scales.new_empty(producer.weight.shape[1]).index_copy_(0, sources, scales)
        producer.weight = producer.weight / divisors
        if producer.bias is not None:
            producer.bias = producer.bias / divisors
    sublayer.output.weight = sublayer.output.weight * scales[:, None]


def _sources(sublayer: Sublayer, layout: Layout) -> Tensor | None:
    """For each input of the last matrix, the value that it is proportional to, if there is one."""
    weight, mix = sublayer.output.weight, sublayer.mix
    if len(sublayer.inputs) == 1 and (isinstance(mix, Attention) or not layout.stores_divisors):
        return None
    own = torch.arange(len(weight), device=weight.device)
    if isinstance(mix, Activation):
        return own
    size, sharing = mix.spec.head_size, mix.spec.query_heads // mix.spec.kv_heads
    return own // (size * sharing) * size + own % size


def _side_by_side(linears: Sequence[Linear]) -> Tensor:
    """Each matrix at one size overall, since a small V matters no less than a large Q."""
    return torch.cat([each.weight / (each.weight.norm() + _TINY) for each in linears], dim=1)


def _search(
    weight: Tensor, costs: Tensor, order: Tensor, sources: Tensor, layout: Layout
) -> Tensor:
    """Minimizes the expected loss: over groups, the squared ranges times the rows' costs.

    Each iteration balances, for every scale, what it adds to the former against what it takes from
    the latter. Inputs with the same source share a scale.
    """
    if not layout.takes_scales:
        return torch.ones_like(costs)
    count = len(weight)
    rows = min(layout.grouping.rows(count), count)
    stored = order if layout.reorders_inputs else torch.arange(count, device=order.device)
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
