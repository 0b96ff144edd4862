"""One pass forward and one back through the original model, a block at a time.

The gradients say which tokens and which outputs of each matrix the predictions depend on. A
matrix's true Hessian, the sum of `kron(outer(x, x), outer(g, g))` over tokens, is approximated as
one Kronecker product: the inputs' Hessian with token weights, times the outputs' Fisher matrix.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from text_generation_server.quantize import token_weights
from text_generation_server.quantize.fisher import Fisher, block_size, damped
from text_generation_server.quantize.hessian import add_lower_gram, mirrored
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.sublayers import (
    FloatLinear,
    Head,
    MoeSublayer,
    Stage,
    Stream,
    Sublayer,
    Tensors,
)
from text_generation_server.utils.progress import Progress

_LEAST_WINDOWS = 8
_WINDOW_SHARE = 3
"""Gradients take longer than all else for a window, and more of them gain less than more text."""
_BACKWARD_COST = 3
_LOGIT_ROWS = 128


def measure(
    model: LayerwiseModel, token_ids: Tensor, seed: int, scratch: Path
) -> Iterator[tuple[int, Tensors]]:
    """Yields each block's index and what `attach` needs, from the last block to the first.

    The blocks' inputs wait in `scratch` for the backward pass.
    """
    token_ids = token_ids[: max(_LEAST_WINDOWS, len(token_ids) // _WINDOW_SHARE)]
    progress = Progress("Measuring gradients", model.layer_count * (1 + _BACKWARD_COST))
    paths = [scratch / f"inputs-{layer}" for layer in range(model.layer_count)]
    windows = model.embed(token_ids)
    for layer, path in enumerate(paths):
        save_file({"x": torch.cat([x.total for x in windows])}, path)
        windows = list(map(model.float_block(layer), windows))
        progress.advance(1)

    gradients = _head_gradients(model.head(), windows, seed)
    for x in windows:
        for name in model.shared_caches:
            x.step.caches[name].values.requires_grad_()
    for layer, path in reversed(list(enumerate(paths))):
        stages = model.stages(layer)
        probes: list[_Probe | _ExpertProbe] = [*map(_Probe, _readers(stages))]
        probes += map(_ExpertProbe, _expert_linears(stages))
        inputs = torch.split(load_file(path)["x"].to(model.device), 1)
        for index, (window, total) in enumerate(zip(windows, inputs, strict=True)):
            start = window.holding(total.detach().requires_grad_())
            gradients[index] = _step_back(stages, start, gradients[index])
        means = (probe.means(token_ids.numel()) for probe in probes)
        yield layer, {name: each.cpu() for tensors in means for name, each in tensors.items()}
        path.unlink()
        progress.advance(_BACKWARD_COST)


def attach(stages: Sequence[Stage], measured: Mapping[str, Tensor]) -> None:
    """Gives a block's matrices their Fisher matrices and token weights."""
    readers = [linear for linears in _readers(stages) for linear in linears]
    for linear in (*readers, *_expert_linears(stages)):
        diagonal, correlations, positions = (
            None if tensor is None else tensor.to(linear.weight.device)
            for tensor in map(measured.get, _names(linear))
        )
        assert diagonal is not None
        linear.fisher, linear.position_weights = Fisher(diagonal, correlations), positions


def logit_gradients(logits: Tensor, signs: Tensor) -> Tensor:
    """Gradients whose covariance over random `signs` is the Fisher matrix at the logits.

    That is `diag(p) - outer(p, p)`. The gradient for a drawn token has the same covariance, but
    is nearly zero for most draws and large for a few, so it needs far more text.
    """
    shares = logits.softmax(-1)
    signed = shares.sqrt().mul_(signs)
    return signed.addcmul_(shares, signed.sum(-1, keepdim=True), value=-1)


def _names(linear: FloatLinear) -> list[str]:
    return [f"{linear.module}.{part}" for part in ("diagonal", "correlations", "positions")]


def _readers(stages: Sequence[Stage]) -> list[list[FloatLinear]]:
    return [each for stage in stages if isinstance(stage, Sublayer) for each in stage.readers]


def _expert_linears(stages: Sequence[Stage]) -> list[FloatLinear]:
    experts = [each for stage in stages if isinstance(stage, MoeSublayer) for each in stage.experts]
    return [linear for expert in experts for linears in expert.readers for linear in linears]


def _head_gradients(head: Head, outputs: list[Stream], seed: int) -> list[Tensor]:
    generator, weight = torch.Generator().manual_seed(seed), head.linear.weight

    def signs(rows: int) -> Tensor:
        """They come from the CPU, whatever the device."""
        return (torch.randint(2, (rows, weight.shape[1]), generator=generator) * 2 - 1).to(weight)

    # One new row of signs makes the whole table new, which saves drawing one for every logit.
    table = signs(_LOGIT_ROWS)

    def gradient(rows: Tensor) -> Tensor:
        logits = head(x := rows.detach().requires_grad_())
        at_logits = logit_gradients(logits.detach(), table.mul_(signs(1))[: len(rows)])
        return torch.autograd.grad(logits, x, at_logits)[0]

    pieces = (torch.split(window.total[0], _LOGIT_ROWS) for window in outputs)
    return [torch.cat(list(map(gradient, rows)))[None] for rows in pieces]


def _step_back(stages: list[Stage], start: Stream, gradient: Tensor) -> Tensor:
    """Backpropagates one window through one block.

    Shared keys and values gather gradients from the blocks that read them. The block that writes
    them comes later in this pass, and takes that sum back through its projections.
    """
    shared = [(cache, cache.values) for cache in start.step.caches.values() if cache is not None]
    x = start
    for stage in stages:
        x = stage(x)
    roots, gradients = [x.total], [gradient]
    for cache, read in shared:
        if cache.values is not read:
            roots.append(cache.values)
            gradients.append(_gradient(read))
    torch.autograd.backward(roots, gradients)
    return _gradient(start.total)


def _gradient(x: Tensor) -> Tensor:
    assert x.grad is not None, "every tensor that is watched has an effect on the block's output"
    return x.grad


class _Probe:
    """Sums the gradients of the matrices that read one input, and so share their token weights."""

    def __init__(self, linears: list[FloatLinear]) -> None:
        self._linears, self._token_weights = linears, list[Tensor]()
        self._column_energies = [each.weight.square().sum(0) for each in linears]
        self._arrived: dict[int, Tensor] = {}
        self._blocks = []
        for index, linear in enumerate(linears):
            size = block_size(outputs := linear.weight.shape[1])
            self._blocks.append(linear.weight.new_zeros(outputs // size, size, size))
            linear.on_gradient = partial(self._receive, index)

    def means(self, tokens: int) -> Tensors:
        tensors: Tensors = {}
        for linear, blocks in zip(self._linears, self._blocks, strict=True):
            diagonal, correlations = Fisher.of(mirrored(blocks) / tokens)
            assert correlations is not None
            parts = (
                diagonal,
                correlations,
                token_weights.by_position(torch.stack(self._token_weights)),
            )
            tensors |= dict(zip(_names(linear), parts, strict=True))
        return tensors

    def _receive(self, index: int, x: Tensor, gradient: Tensor) -> None:
        self._arrived[index] = gradient.flatten(0, -2)
        if len(self._arrived) < len(self._linears):
            return
        gradients = [self._arrived.pop(index) for index in range(len(self._linears))]
        # A column's rounding errors are in proportion to its weights.
        pairs = zip(gradients, self._column_energies, strict=True)
        energies = torch.stack([each.square() @ columns for each, columns in pairs]).sum(0)
        self._token_weights.append(weights := token_weights.from_gradients(x, energies))
        for blocks, each in zip(self._blocks, gradients, strict=True):
            parts = (each * weights.rsqrt()[:, None]).chunk(len(blocks), dim=1)
            for block, part in zip(blocks, parts, strict=True):
                add_lower_gram(block, part)


class _ExpertProbe:
    """An expert sees too few tokens for more than its Fisher matrix's diagonal."""

    def __init__(self, linear: FloatLinear) -> None:
        self._name, self._sums = _names(linear)[0], torch.zeros_like(linear.weight[0])
        linear.on_gradient = self._receive

    def means(self, tokens: int) -> Tensors:
        return {self._name: damped(self._sums / tokens)}

    def _receive(self, x: Tensor, gradient: Tensor) -> None:
        self._sums += gradient.square().sum(0)
