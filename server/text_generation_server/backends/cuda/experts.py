"""A mixture of experts, as two routed products with an activation between them."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.backends.cuda.kernel_set import KernelSet
from text_generation_server.backends.cuda.routed.base import Piece, RoutedWeights, Routes
from text_generation_server.backends.specs import LinearWeights, MlpWeights
from text_generation_server.utils.errors import UserError


class Mixture:
    def __init__(
        self,
        kernels: KernelSet,
        target: Target,
        mlps: Sequence[MlpWeights],
    ) -> None:
        self._count = len(mlps)
        self._up = _Projection(kernels, target, [mlp.up for mlp in mlps], target.dtype)
        self._down = _Projection(kernels, target, [mlp.down for mlp in mlps], torch.float32)
        self._activation = mlps[0].activation._replace(factors=None)
        self._rows = kernels.for_activation(self._activation, self._up.width)
        self._factors = _stacked([mlp.activation.factors for mlp in mlps], 1.0, target)

    def __call__(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        routes = Routes.of(choices.flatten(), self._count)
        activated = self._rows.activation(self._up(x, routes), *self._activation)
        if self._factors is not None:
            activated *= self._factors.index_select(0, routes.choices)
        terms = self._down(activated, routes).view(*choices.shape, -1)
        return torch.bmm(weights[:, None], terms)[:, 0]


class _Projection:
    """Every expert's, from a row or a slot of inputs to a slot of outputs."""

    def __init__(
        self,
        kernels: KernelSet,
        target: Target,
        experts: Sequence[LinearWeights],
        dtype: torch.dtype,
    ) -> None:
        members = [_side_by_side(weights) for weights in experts]
        shapes = {(pieces[0].matrix.in_features, pieces[-1].columns.stop) for pieces in members}
        if len(shapes) > 1:
            raise UserError(
                f"The experts of one layer have different shapes ({sorted(shapes)}), which the "
                "cuda backend cannot run; use --backend cpu"
            )
        [(inputs, self.width)], self._dtype = shapes, dtype
        self._multiply = kernels.routed("experts", RoutedWeights(members, inputs, dtype))
        self._bias = _stacked([weights.bias for weights in experts], 0.0, target)

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        output = x.new_empty((len(routes.choices), self.width), dtype=self._dtype)
        self._multiply(x, routes, output)
        if self._bias is not None:
            output += self._bias.index_select(0, routes.choices)
        return output


def _side_by_side(weights: LinearWeights) -> list[Piece]:
    starts = accumulate((matrix.out_features for matrix in weights.matrices), initial=0)
    return list(map(Piece, weights.matrices, starts))


def _stacked(vectors: Sequence[Tensor | None], neutral: float, target: Target) -> Tensor | None:
    """float32 [experts, width] on the device, or None if it would change nothing."""
    like = next((it for it in vectors if it is not None and (it != neutral).any()), None)
    if like is None:
        return None
    rows = [torch.full_like(like, neutral) if it is None else it for it in vectors]
    return torch.stack(rows).to(target.device, torch.float32)
