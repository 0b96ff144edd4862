"""Measures what rounding each group of each matrix would add to the model's KL divergence.

A squared error costs what its row costs in the inputs' Hessian, times what its column costs in the
outputs' Fisher matrix. Unlike a block's relative error, that is comparable between blocks, and is
not misled by a few huge activations.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.quantize import awq
from text_generation_server.quantize.formats.exl2_measurement import Losses
from text_generation_server.quantize.formats.exl2_presets import GROUP_SIZES
from text_generation_server.quantize.grid_types import Coded
from text_generation_server.quantize.hessian import add_lower_gram, held_out_costs, mirrored
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.sublayers import (
    Blocks,
    FloatLinear,
    MoeSublayer,
    Stream,
    Sublayer,
)
from text_generation_server.utils.progress import track
from text_generation_server.weights import WIDTHS

_LEAST_WINDOWS = 8
_WINDOW_SHARE = 8
_COLUMNS = 64
"""How many of a matrix's columns are really rounded."""

_Measured = Iterator[tuple[str, Losses]]


def measure(
    blocks: Blocks,
    model: LayerwiseModel,
    token_ids: Tensor,
    damping: float,
    scaling: awq.ScalingOptions,
) -> dict[str, Losses]:
    """Returns the losses by module."""
    windows = model.embed(token_ids[: max(_LEAST_WINDOWS, len(token_ids) // _WINDOW_SHARE)])
    losses: dict[str, Losses] = {}
    for layer in track("Measuring rounding errors", range(model.layer_count)):
        for stage in blocks(layer):
            if isinstance(stage, Sublayer):
                losses.update(_sublayer(stage, windows, damping, scaling))
                continue
            if isinstance(stage, MoeSublayer):
                losses.update(_moe(stage, windows, damping, scaling))
            windows[:] = map(stage, windows)
    return losses


def _sublayer(
    sublayer: Sublayer, windows: list[Stream], damping: float, scaling: awq.ScalingOptions
) -> _Measured:
    """Also advances the windows past the sublayer."""
    firsts = [linears[0] for linears in sublayer.readers]
    grams = [each.weight.new_zeros(2, len(each.weight), len(each.weight)) for each in firsts]
    for index, window in enumerate(windows):
        trace = sublayer.trace(window)
        windows[index] = trace.result
        inputs = [trace.normed, *(call.x for call in trace.inner), trace.mixed]
        for gram, linear, x in zip(grams, firsts, inputs, strict=True):
            rows = (x * linear.token_factors(x)).flatten(0, -2)
            # The halves are the even and the odd windows, or the two ends of a single one.
            pieces = rows.tensor_split(2) if len(windows) == 1 else [rows]
            for half, piece in enumerate(pieces, index):
                add_lower_gram(gram[half % 2], piece)
    tokens = len(windows) * windows[0].total.shape[1] / 2
    halves = [mirrored(gram) / tokens for gram in grams]
    first, *inner, last = (each.mean(0) for each in halves)
    scaled_orders = [
        awq.search_inputs(sublayer, first, damping, scaling),
        *(
            awq.unscaled(each.linear, hessian.diagonal(), scaling)
            for each, hessian in zip(sublayer.inner, inner, strict=True)
        ),
        awq.search_output(sublayer, last.diagonal(), damping, scaling),
    ]
    for linears, hessians, scaled in zip(sublayer.readers, halves, scaled_orders, strict=True):
        hessians /= scaled.scales[:, None] * scaled.scales
        costs = held_out_costs(hessians, tokens, scaled.order, damping, linears[0].module)
        yield from ((each.module, _rounding_losses(each, scaled, costs)) for each in linears)


def _moe(
    moe: MoeSublayer, windows: list[Stream], damping: float, scaling: awq.ScalingOptions
) -> _Measured:
    """An expert's own tokens are too few for a Hessian, so only its diagonal is used for `down`."""
    normed, shares = moe.route(windows[0].holding(torch.cat([x.visible for x in windows])))
    linears = [linear for expert in moe.experts for linear in expert.inputs]
    tokens = len(normed) / 2
    halves = torch.stack([half.T @ half / tokens for half in normed.tensor_split(2)])
    order = awq.shared_order(linears, normed.square().sum(0), scaling)
    costs = held_out_costs(halves, tokens, order, damping, linears[0].module)
    unscaled = awq.ScaledOrder(order, torch.ones_like(costs))
    yield from ((each.module, _rounding_losses(each, unscaled, costs)) for each in linears)
    for expert, share in zip(moe.experts, shares, strict=True):
        mixed = expert.mixed(normed[share != 0], windows[0].step)
        energies = mixed.square().sum(0) / max(len(mixed), 1)
        scaled = awq.search_output(expert, energies, damping, scaling)
        divided = energies / scaled.scales.square()
        costs = (divided + damping * divided.mean())[scaled.order]
        yield expert.output.module, _rounding_losses(expert.output, scaled, costs)


def _rounding_losses(linear: FloatLinear, scaled: awq.ScaledOrder, costs: Tensor) -> Losses:
    """Rounds a sample of the columns, drawn in proportion to how much each matters."""
    weight = (linear.weight * scaled.scales[:, None])[scaled.order]
    energies = weight.square().sum(0).clamp(min=1e-30)
    cumulative = (linear.column_costs * energies).cumsum(0)
    quantiles = (torch.arange(_COLUMNS, device=weight.device) + 0.5) / _COLUMNS
    columns = torch.searchsorted(cumulative, quantiles * cumulative[-1])
    sample, shares = weight[:, columns], cumulative[-1] / _COLUMNS / energies[columns]
    row_peaks = weight.abs().amax(1, keepdim=True)

    def losses(size: int) -> list[list[float]]:
        """All groups are rounded at once, side by side: [size, groups, columns]."""
        rows, row_costs, peaks = (
            functional.pad(each, (0, 0, 0, -len(each) % size))
            .unfold(0, size, size)
            .permute(2, 0, 1)
            for each in (sample, costs[:, None], row_peaks)
        )
        rows, peaks = rows.flatten(1), peaks.amax(0).expand(-1, _COLUMNS).flatten()
        by_width = []
        for bits in WIDTHS:
            grids = Coded().candidates(rows, bits, peaks)
            errors = grids.steps(rows[:, None]).mul_(grids.scale).sub_(rows[:, None]).square_()
            by_group = errors.view(size, len(grids.scale), -1, _COLUMNS).mul_(row_costs[:, None])
            by_width.append(by_group.sum(0).amin(0) @ shares / 2)
        return list(torch.stack(by_width, dim=1).tolist())

    return {size: losses(size) for size in GROUP_SIZES}
