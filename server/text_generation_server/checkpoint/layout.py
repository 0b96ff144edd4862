"""What can be known of a packed matrix without reading its values."""

from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.weights import Group, PackedWeight


class PackedLayout(NamedTuple):
    stored_bytes: int
    """Of all its tensors but the bias."""
    groups: tuple[Group, ...]
    """As in `PackedWeight`, like the permutation."""
    permutation: Tensor | None = None
    has_zeros: bool = False
    """Whether the settings allow zero points off the middle of the range."""

    def meta_weight(self, in_features: int, out_features: int) -> PackedWeight:
        """A matrix with this layout, made of meta tensors, which take no memory."""
        words = torch.empty(sum(group.words for group in self.groups), out_features, device="meta")
        table = torch.empty(len(self.groups), out_features, device="meta")
        zeros = table if self.has_zeros else None
        return PackedWeight(words, self.groups, table, zeros, self.permutation, in_features)
