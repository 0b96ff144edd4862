"""Unquantized weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from text_generation_server.weights.base import DIFFERENT_ENCODINGS, Weight, concat_refusal


@dataclass(frozen=True, eq=False)
class DenseWeight:
    """`y = x @ weight.T`."""

    weight: Tensor
    """[outputs, inputs] as in `nn.Linear`, in the type that the checkpoint stores."""

    encoding: ClassVar[str] = "dense"
    row_alignment: ClassVar[int] = 1

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    @property
    def permutation(self) -> None:
        return None

    def dequantize(self) -> Tensor:
        return self.weight.float().T

    def select_columns(self, columns: slice | Tensor) -> DenseWeight:
        return DenseWeight(self.weight[columns])

    def with_permutation(self, permutation: Tensor, in_features: int) -> DenseWeight:
        zeros = self.weight.new_zeros(self.out_features, in_features)
        return DenseWeight(zeros.index_add_(1, permutation, self.weight))

    def concat_refusal(self, other: Weight) -> str | None:
        if not isinstance(other, DenseWeight):
            return DIFFERENT_ENCODINGS
        return None if self.weight.dtype == other.weight.dtype else "their types differ"

    def concat(self, others: Sequence[DenseWeight]) -> DenseWeight:
        if refusal := concat_refusal([self, *others]):
            raise ValueError(f"the weights cannot be concatenated: {refusal}")
        return DenseWeight(torch.cat([each.weight for each in (self, *others)]))
