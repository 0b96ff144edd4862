"""What can be known of a stored matrix without reading its values."""

from typing import NamedTuple

from torch import Tensor

from text_generation_server.matrix import Group


class Layout(NamedTuple):
    stored_bytes: int
    """Of all its tensors but the bias."""
    groups: tuple[Group, ...] = ()
    """As in `PackedMatrix`, like the permutation. A dense matrix has none."""
    permutation: Tensor | None = None
    has_zeros: bool = False
    """Whether the settings allow zero points off the middle of the range."""
    dense_dtype: str | None = None
    """The type of a dense matrix, as safetensors names it."""
