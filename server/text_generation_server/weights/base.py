"""What every weight encoding provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, Self

from torch import Tensor

DIFFERENT_ENCODINGS = "only some are quantized"


class Weight(Protocol):
    """A matrix as [inputs, outputs]: a row belongs to an input, and a column to an output.

    No method changes a stored number. Instances compare and hash by identity.
    """

    @property
    def encoding(self) -> str:
        """The key of this encoding in each backend's table of kernels."""

    @property
    def row_alignment(self) -> int:
        """Readers slice the stored rows only at multiples of this. It must divide the 32 rows in
        which `partition_features` divides a matrix among shards."""

    @property
    def in_features(self) -> int: ...

    @property
    def out_features(self) -> int: ...

    @property
    def permutation(self) -> Tensor | None:
        """int64 [stored rows]: the input that each stored row multiplies. None means in order."""

    def dequantize(self) -> Tensor:
        """float32 [inputs, outputs]."""

    def select_columns(self, columns: slice | Tensor) -> Self: ...

    def with_permutation(self, permutation: Tensor, in_features: int) -> Self:
        """The same rows as a matrix over `in_features` inputs: row i reads `permutation[i]`."""

    def concat_refusal(self, other: Weight) -> str | None:
        """Why `concat` would decline `other`, or None if it would not."""

    def concat(self, others: Sequence[Self]) -> Self:
        """This matrix's columns, followed by those of the others."""


def concat_refusal(weights: Sequence[Weight]) -> str | None:
    """Why the weights cannot become one matrix, or None if they can."""
    return next(filter(None, map(weights[0].concat_refusal, weights[1:])), None)


def shares_permutation(first: Weight, second: Weight) -> bool:
    if first.permutation is None or second.permutation is None:
        return first.permutation is second.permutation
    return first.permutation.equal(second.permutation)
