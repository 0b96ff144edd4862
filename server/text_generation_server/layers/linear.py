"""Projections of one input, fused into one matrix when their row groups line up."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.base import Backend, Weights
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.cut import ALL, Cut, Index
from text_generation_server.matrix import Matrix


class Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None = None


class StoredProjection(NamedTuple):
    """A projection that is still on disk, so that a shard can read just its part."""

    checkpoint: Checkpoint
    module: str
    inputs: int
    outputs: int

    def input_order(self) -> Tensor | None:
        """The input that each stored row multiplies. None means in order."""
        return self.checkpoint.input_order(self.module, self.inputs)

    def read(self) -> Projection:
        return self.read_columns(ALL)

    def read_columns(self, columns: Index) -> Projection:
        matrix = self.checkpoint.matrix(self.module, self.inputs, self.outputs, Cut(None, columns))
        bias = self.checkpoint.bias(self.module, self.outputs)
        return Projection(matrix, None if bias is None else bias[columns])

    def read_rows(self, rows: range) -> Projection:
        """Some stored rows, over their own inputs. Only the first rows come with the bias."""
        matrix = self.checkpoint.matrix(self.module, self.inputs, self.outputs, Cut(rows))
        bias = self.checkpoint.bias(self.module, self.outputs)
        return Projection(matrix, bias if rows.start == 0 else None)


def side_by_side(backend: Backend, projections: Sequence[Projection]) -> Weights:
    first, *others = matrices = [projection.matrix for projection in projections]
    if others and backend.fuses_matrices and all(map(first.lines_up_with, others)):
        matrices = [first.concatenate(others)]
    return Weights(matrices, _joined_bias(projections))


class Linear:
    """The projections' outputs side by side, the same whether or not they were fused."""

    def __init__(self, backend: Backend, *projections: Projection) -> None:
        weights = side_by_side(backend, projections)
        self.fused = len(weights.matrices) == 1
        self._multiply = backend.linear(weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x)


def _joined_bias(projections: Sequence[Projection]) -> Tensor | None:
    if all(bias is None for _, bias in projections):
        return None
    parts = [torch.zeros(m.out_features) if bias is None else bias for m, bias in projections]
    return torch.cat([part.float() for part in parts])
