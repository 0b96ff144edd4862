"""Measures what rounding each group of each matrix would add to the model's KL divergence.

To second order, an error in a matrix's output costs half its square times the Fisher information
there: the mean squared gradient of the log-probability of tokens that the model itself draws. One
pass forward and one back give that for every matrix. Unlike a block's relative error, it is
comparable between blocks, and is not misled by a few huge activations.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from text_generation_server.quantize import awq
from text_generation_server.quantize.calibrated import output_weights
from text_generation_server.quantize.formats.exl2_measurement import Losses
from text_generation_server.quantize.formats.exl2_presets import GROUP_SIZES
from text_generation_server.quantize.generation import draw
from text_generation_server.quantize.hessian import Factor, add_lower_gram, mirrored
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.options import Calibration
from text_generation_server.quantize.rounding import fit_coded
from text_generation_server.quantize.sublayers import FloatLinear, Head, Stream, Sublayer, Trace
from text_generation_server.utils.progress import Progress
from text_generation_server.weights import WIDTHS

_LEAST_WINDOWS = 8
_WINDOW_SHARE = 4
_COLUMNS = 64
"""How many of a matrix's columns are really rounded."""
_BACKWARD_COST = 4


def measure(
    model: LayerwiseModel,
    token_ids: Tensor,
    calibration: Calibration,
    scaling: awq.ScalingOptions,
    scratch: Path,
) -> dict[str, Losses]:
    """Returns the losses by module. Block inputs are saved in `scratch` for the backward pass."""
    token_ids = token_ids[: max(_LEAST_WINDOWS, len(token_ids) // _WINDOW_SHARE)]
    progress = Progress("Measuring", model.layer_count * (1 + _BACKWARD_COST))
    paths = [scratch / f"inputs-{layer}" for layer in range(model.layer_count)]
    x = model.embed(token_ids)
    for layer, path in enumerate(paths):
        save_file({"x": x}, path)
        block = model.float_block(layer)
        x = torch.cat([block(window, model.whole_window) for window in torch.split(x, 1)])
        progress.advance(1)

    gradients = _head_gradients(model.head(), x, calibration.seed)
    losses: dict[str, Losses] = {}
    for layer, path in reversed(list(enumerate(paths))):
        attention, mlp = model.sublayers(layer)
        assert isinstance(mlp, Sublayer)
        probes = [_Probe(attention), _Probe(mlp)]
        inputs = torch.split(load_file(path)["x"].to(model.device), 1)
        windows = zip(inputs, gradients, strict=True)
        gradients = [_step_back(probes, x, gradient) for x, gradient in windows]
        for probe in probes:
            losses |= probe.losses(calibration.damping, scaling)
        path.unlink()
        progress.advance(_BACKWARD_COST)
    return losses


def _head_gradients(head: Head, outputs: Tensor, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    gradients = []
    for window in torch.split(outputs, 1):
        logits = head(x := window.detach().requires_grad_())[0]
        loss = functional.cross_entropy(logits, draw(logits.detach(), generator), reduction="sum")
        gradients.append(torch.autograd.grad(loss, x)[0])
    return gradients


class _Probe:
    """Sums, over tokens, a sublayer's input moments and its matrices' squared output gradients."""

    def __init__(self, sublayer: Sublayer) -> None:
        self.sublayer = sublayer
        linears = [*sublayer.inputs, sublayer.output]
        self._grams = [each.weight.new_zeros(2 * [len(each.weight)]) for each in linears[-2:]]
        self._fishers = [torch.zeros_like(each.weight[0]) for each in linears]
        self._tokens = 0

    @torch.no_grad()
    def add(self, trace: Trace, gradients: list[Tensor]) -> None:
        weights = output_weights(self.sublayer, trace)
        add_lower_gram(self._grams[0], trace.normed)
        add_lower_gram(self._grams[1], trace.mixed * weights)
        weighted = [*gradients[:-1], gradients[-1] / weights]
        for fisher, gradient in zip(self._fishers, weighted, strict=True):
            fisher += gradient.square().sum((0, 1))
        self._tokens += weights.numel()

    def losses(self, damping: float, scaling: awq.ScalingOptions) -> dict[str, Losses]:
        sublayer = self.sublayer
        first, last = (mirrored(gram) / self._tokens for gram in self._grams)
        stages = [
            (sublayer.inputs, first, awq.search_inputs(sublayer, first, damping, scaling)),
            ([sublayer.output], last, awq.search_output(sublayer, last.diag(), damping, scaling)),
        ]
        fishers = iter(self._fishers)
        losses = {}
        for linears, hessian, scaled_order in stages:
            scaled = hessian / (scaled_order.scales[:, None] * scaled_order.scales)
            costs = Factor.of(scaled, scaled_order.order, damping, linears[0].module).costs
            for linear in linears:
                fisher = next(fishers) / self._tokens
                losses[linear.module] = _rounding_losses(linear, scaled_order, costs, fisher)
        return losses


def _step_back(probes: list[_Probe], window: Tensor, gradient: Tensor) -> Tensor:
    """Backpropagates through one block, and adds its gradients to the probes."""
    x = window.detach().requires_grad_()
    attention = probes[0].sublayer.trace(Stream(x, x))
    mlp = probes[1].sublayer.trace(attention.result)
    outputs = [output for trace in (attention, mlp) for output in (*trace.parts, trace.projected)]
    at_input, *found = torch.autograd.grad(mlp.result.total, [x, *outputs], gradient)
    split = len(attention.parts) + 1
    probes[0].add(attention, found[:split])
    probes[1].add(mlp, found[split:])
    return at_input


def _rounding_losses(
    linear: FloatLinear, scaled_order: awq.ScaledOrder, costs: Tensor, fisher: Tensor
) -> Losses:
    """Rounds a sample of the columns, drawn in proportion to how much each matters."""
    weight = (linear.weight * scaled_order.scales[:, None])[scaled_order.order]
    energies = weight.square().sum(0).clamp(min=1e-30)
    cumulative = (fisher * energies).cumsum(0)
    quantiles = (torch.arange(_COLUMNS, device=weight.device) + 0.5) / _COLUMNS
    columns = torch.searchsorted(cumulative, quantiles * cumulative[-1])
    sample, shares = weight[:, columns], cumulative[-1] / _COLUMNS / energies[columns]

    def loss(rows: Tensor, row_costs: Tensor, bits: int) -> float:
        errors = fit_coded(rows, bits, row_costs).squared_errors(rows)
        return float(row_costs @ errors @ shares) / 2

    return {
        size: [
            [loss(rows, row_costs, bits) for bits in WIDTHS]
            for rows, row_costs in zip(
                torch.split(sample, size), torch.split(costs, size), strict=True
            )
        ]
        for size in GROUP_SIZES
    }
