"""A checkpoint and a backend with which a model loads, though no matrix is read."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.cut import WHOLE, Cut
from text_generation_server.checkpoint.layout import Layout
from text_generation_server.checkpoint.tensors import FLOATS
from text_generation_server.models.decoder import Decoder
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import DenseMatrix, Matrix, PackedMatrix

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}

# Past these the config is nonsense, and going on could take all time or memory.
_MOST_PROBLEMS = 100
_LONGEST_AXIS = 1 << 22


@dataclass(frozen=True)
class StoredMatrix:
    module: str
    weights: int
    stored_bytes: int
    """With scales, zero points and tables."""
    widths: list[int]
    """The bits of its values."""


def average_bits(matrices: Iterable[StoredMatrix]) -> float | None:
    sizes = [(matrix.stored_bytes, matrix.weights) for matrix in matrices]
    return 8 * sum(size for size, _ in sizes) / sum(count for _, count in sizes) if sizes else None


class DryBackend(ReferenceBackend):
    """The reference leaves weights alone until it computes. Only fusing would copy them."""

    fuses_matrices = False


class DryCheckpoint(Checkpoint):
    """Checks and notes what the only shard asks for, and gives matrices that take no memory.

    A tensor that cannot be used is noted too, and replaced, so that the model asks for the rest.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        vars(self).update(vars(checkpoint))
        self.matrices: dict[str, StoredMatrix] = {}
        self.vector_bytes: dict[str, int] = {}
        self.problems: dict[str, str] = {}
        """By module or tensor."""

    @property
    def stored_bytes(self) -> int:
        matrices = self.matrices.values()
        return sum(self.vector_bytes.values()) + sum(each.stored_bytes for each in matrices)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        try:
            tensor = super().tensor(name, shape)
        except UserError as error:
            self._note(name, error, shape)
            return hollow(torch.float32, *shape)
        self.vector_bytes[name] = tensor.nbytes
        return tensor

    def bias(self, module: str, out_features: int) -> Tensor | None:
        name = f"{module}.bias"
        return self.tensor(name, (out_features,)) if self.has(name) else None

    def has_own_head(self, module: str, embedding: str) -> bool:
        return False  # Only the values of two large tensors could show it.

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        return None  # It only picks columns, and `matrix` checks it.

    def matrix(self, module: str, in_features: int, out_features: int, cut: Cut = WHOLE) -> Matrix:
        if not self.is_packed(module):
            return self.dense(module, in_features, out_features, cut)
        try:
            layout = self.layout(module, in_features, out_features)
        except UserError as error:
            self._note(module, error, (out_features, in_features))
            return hollow_dense(in_features, out_features, cut)
        widths = sorted({group.bits for group in layout.groups})
        weights = in_features * out_features
        self.matrices[module] = StoredMatrix(module, weights, layout.stored_bytes, widths)
        return _hollow_packed(layout, in_features, _width(cut, out_features))

    def dense(
        self, module: str, in_features: int, out_features: int, cut: Cut = WHOLE
    ) -> DenseMatrix:
        name, shape, dtype = f"{module}.weight", (out_features, in_features), torch.float16
        try:
            if not self.has(name):
                super().dense(module, in_features, out_features)  # Raises, with the reason.
            self._tensors.check(name, shape, FLOATS)
        except UserError as error:
            self._note(module, error, shape)
        else:
            dtype, size = _DTYPES[self._tensors.header(name).dtype], self._tensors.measure([name])
            self.matrices[module] = StoredMatrix(module, prod(shape), size, [8 * dtype.itemsize])
        return hollow_dense(in_features, out_features, cut, dtype)

    def _note(self, name: str, error: UserError, shape: tuple[int, ...]) -> None:
        if len(self.problems) >= _MOST_PROBLEMS or max(shape) > _LONGEST_AXIS:
            raise error
        self.problems[name] = str(error)
        # They should not be reported again, as unused.
        self._tensors.skip([each for each in self._tensors if name in (each, module_of(each))])


def load_all_but_blocks(model: Decoder) -> None:
    outer = copy(model)
    outer.layer_count = 0
    outer.load_weights()


def module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def hollow_dense(
    in_features: int, out_features: int, cut: Cut, dtype: torch.dtype = torch.float16
) -> DenseMatrix:
    return DenseMatrix(hollow(dtype, _width(cut, out_features), in_features))


def _width(cut: Cut, out_features: int) -> int:
    return len(range(out_features)[cut.columns] if isinstance(cut.columns, slice) else cut.columns)


def hollow(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.ones((), dtype=dtype).expand(shape)


def _hollow_packed(layout: Layout, in_features: int, columns: int) -> PackedMatrix:
    groups = layout.groups
    return PackedMatrix(
        hollow(torch.int32, sum(group.words for group in groups), columns),
        groups,
        hollow(torch.float16, len(groups), columns),
        hollow(torch.uint8, len(groups), columns) if layout.has_zeros else None,
        layout.permutation,
        in_features,
    )
