"""The size of a loadable checkpoint's weights, from its headers alone: quick enough for a start."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.cut import WHOLE, Cut
from text_generation_server.checkpoint.weights import is_surplus
from text_generation_server.inspection.dry_run import (
    DryBackend,
    DryCheckpoint,
    StoredMatrix,
    average_bits,
    hollow,
    hollow_dense,
    load_all_but_blocks,
    module_of,
)
from text_generation_server.models import describe_model
from text_generation_server.weights import Matrix


class WeightSizes(NamedTuple):
    bits_per_weight: float
    """Over the layers' matrices, with their scales and tables."""
    stored_bytes: int
    """Of the tensors that the whole model uses."""


def weight_sizes(checkpoint: Checkpoint) -> WeightSizes:
    """For after the load: it counts tensors as read."""
    headers = _HeadersOnly(checkpoint)
    model = describe_model(headers, DryBackend())
    for layer in range(model.layer_count):
        model.load_block(layer)
    bits = average_bits(headers.matrices.values())
    assert bits is not None
    load_all_but_blocks(model)
    return WeightSizes(bits, headers.stored_bytes)


class _HeadersOnly(DryCheckpoint):
    """Reading a layout means sorting a permutation, and a mixture of experts has thousands."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._module_bytes: Counter[str] = Counter()
        for name in self._tensors:
            if not name.endswith(".bias") and not is_surplus(name):
                self._module_bytes[module_of(name)] += self._tensors.header(name).nbytes

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.vector_bytes[name] = self._tensors.header(name).nbytes
        return hollow(torch.float32, *shape)

    def matrix(self, module: str, in_features: int, out_features: int, cut: Cut = WHOLE) -> Matrix:
        weights = in_features * out_features
        self.matrices[module] = StoredMatrix(module, weights, self._module_bytes[module], [])
        return hollow_dense(in_features, out_features, cut)
