"""Projections of one input, fused into one matrix when their row groups line up."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from text_generation_server.backends.base import Backend, LowRank, Weights
from text_generation_server.layers.projection import Projection

Adaptable = Callable[[Tensor, Tensor | None], Tensor]
"""From x and each row's adapter, which is None where no adapter is loaded."""


class Linear:
    """The projections' outputs side by side, the same whether or not they were fused."""

    def __init__(self, backend: Backend, *projections: Projection) -> None:
        weights, updates = side_by_side(backend, projections), list(_placed_updates(projections))
        self.fused = len(weights.matrices) == 1
        self.misalignment = _misalignment(projections)
        self._multiply = backend.linear(weights)
        self._update = backend.low_rank(updates) if updates else None

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        y = self._multiply(x)
        return y if self._update is None or adapters is None else self._update(x, y, adapters)


def side_by_side(backend: Backend, projections: Sequence[Projection]) -> Weights:
    first, *others = matrices = [projection.matrix for projection in projections]
    if others and backend.fuses_matrices and _misalignment(projections) is None:
        matrices = [first.concatenate(others)]
    return Weights(matrices, _joined_bias(projections))


def _misalignment(projections: Sequence[Projection]) -> str | None:
    first, *others = (projection.matrix for projection in projections)
    return next(filter(None, map(first.misalignment, others)), None)


def _joined_bias(projections: Sequence[Projection]) -> Tensor | None:
    if all(projection.bias is None for projection in projections):
        return None
    parts = [torch.zeros(m.out_features) if bias is None else bias for m, bias, _ in projections]
    return torch.cat([part.float() for part in parts])


def _placed_updates(projections: Sequence[Projection]) -> Iterator[LowRank]:
    column = 0
    for matrix, _, updates in projections:
        yield from (update._replace(first_column=column) for update in updates)
        column += matrix.out_features
