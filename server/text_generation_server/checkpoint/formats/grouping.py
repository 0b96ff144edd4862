"""What the formats of one bit width share: each input belongs to a group with a scale and zero."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from text_generation_server.bits import gather, pack
from text_generation_server.checkpoint.config import Config
from text_generation_server.matrix import BLOCK_ROWS, Group, PackedMatrix

ALL_INPUTS = -1


@dataclass(frozen=True)
class Grouping:
    size: int
    """Inputs per group, or `ALL_INPUTS`. The last group may be short."""

    @classmethod
    def read(cls, settings: Config, key: str) -> Grouping:
        size = settings.integer(key)
        if size <= 0 and size != ALL_INPUTS:
            raise settings.invalid(key, "positive, or -1 for a single group")
        return cls(size)

    def rows(self, in_features: int) -> int:
        return in_features if self.size == ALL_INPUTS else self.size

    def count(self, in_features: int) -> int:
        return -(-in_features // self.rows(in_features))

    def in_order(self, in_features: int) -> Tensor:
        """The group of each input, where groups are consecutive."""
        return torch.arange(in_features) // self.rows(in_features)


def grouped_matrix(
    words: Tensor, bits: int, scales: Tensor, zeros: Tensor, group_of_input: Tensor
) -> PackedMatrix:
    """Reorders the rows of `words` so that each group is a run of whole blocks."""
    in_features = len(group_of_input)
    sizes = torch.bincount(group_of_input, minlength=len(scales))
    if not sizes.all():
        scales, zeros, sizes = scales[sizes > 0], zeros[sizes > 0], sizes[sizes > 0]
    order = group_of_input.argsort(stable=True)
    permutation: Tensor | None = order
    if (sizes % BLOCK_ROWS).any():
        words, permutation = _gather_padded(words, bits, zeros, torch.split(order, sizes.tolist()))
    elif torch.equal(order, torch.arange(in_features)):
        permutation = None
    else:
        words = gather(words, bits, order)
    groups = tuple(Group(size + -size % BLOCK_ROWS, bits) for size in sizes.tolist())
    is_symmetric = bool((zeros == 1 << (bits - 1)).all())
    return PackedMatrix(
        words, groups, scales, None if is_symmetric else zeros, permutation, in_features
    )


def _gather_padded(
    words: Tensor, bits: int, zeros: Tensor, inputs_by_group: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """The words and permutation of groups filled up with rows that hold their zero points."""
    # With the zero points packed ahead of the values, value g is the filling for group g.
    fillings = torch.nn.functional.pad(zeros, (0, 0, 0, -len(zeros) % BLOCK_ROWS))
    sources, permutation = [], []
    for group, inputs in enumerate(inputs_by_group):
        missing = -len(inputs) % BLOCK_ROWS
        sources += [inputs + len(fillings), torch.full((missing,), group)]
        permutation += [inputs, inputs[-1].expand(missing)]
    extended = torch.cat([pack(fillings, bits), words])
    return gather(extended, bits, torch.cat(sources)), torch.cat(permutation)
