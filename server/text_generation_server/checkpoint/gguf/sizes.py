"""What the translators of the architectures' settings take and give."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MAX_HEADS = MAX_EXPERTS = MAX_HEAD_SIZE = 4096

Values = dict[str, Any]
"""Keys of a `config.json`."""

Factors = Mapping[str, Sequence[float]]
"""The values of those `rope.FACTOR_TENSORS` that the model has."""

Shapes = Mapping[str, Sequence[int]]
"""By the tensors' stored names. They tell what the converter leaves out of the metadata."""


class Sizes(NamedTuple):
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    layer_heads: Sequence[tuple[int, int]] = ()
    """Each layer's `kv_heads` and `head_size`, where the layers differ."""
    draft_layers: int = 0
    """How many blocks for multi-token prediction follow the `layers`. Only the first is used."""

    def of_layer(self, layer: int) -> "Sizes":
        if layer >= len(self.layer_heads):
            return self
        kv_heads, head_size = self.layer_heads[layer]
        return self._replace(kv_heads=kv_heads, head_size=head_size)
