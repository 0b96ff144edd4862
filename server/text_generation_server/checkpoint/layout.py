"""What can be known of a packed matrix without reading its values."""

from typing import NamedTuple

from torch import Tensor

from text_generation_server.weights import Group


class Layout(NamedTuple):
    stored_bytes: int
    """Of all its tensors but the bias."""
    groups: tuple[Group, ...]
    """As in `PackedMatrix`, like the permutation."""
    permutation: Tensor | None = None
    has_zeros: bool = False
    """Whether the settings allow zero points off the middle of the range."""
