"""What can be known of a matrix without reading its values."""

from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.weights import Group, PackedWeight, Weight


class MatrixHeader(NamedTuple):
    weight: Weight
    """It holds meta tensors, so it shows only what the matrix could be concatenated with."""
    stored_bytes: int
    """This counts scales, zero points and tables, but not the bias."""
    widths: list[float]
    """The bit widths of its values."""


def packed_header(
    stored_bytes: int,
    groups: tuple[Group, ...],
    permutation: Tensor | None,
    in_features: int,
    out_features: int,
    has_zeros: bool = False,
) -> MatrixHeader:
    """`has_zeros` says whether the settings allow zero points off the middle of the range."""
    words = torch.empty(sum(group.words for group in groups), out_features, device="meta")
    table = torch.empty(len(groups), out_features, device="meta")
    weight = PackedWeight(
        words, groups, table, table if has_zeros else None, permutation, in_features
    )
    return MatrixHeader(weight, stored_bytes, sorted({group.bits for group in groups}))
