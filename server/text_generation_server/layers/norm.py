"""RMSNorm and LayerNorm."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from text_generation_server.layers.base import Layer, Vector

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.backends.base import Operation
    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.layers.bind import Loader


@dataclass(frozen=True, eq=False)
class Norm(Layer):
    name: str
    size: int
    epsilon: float
    is_layer_norm: bool = False
    """LayerNorm has a bias too. Otherwise this is RMSNorm."""
    offset: float = 0.0
    """The norm multiplies by its stored weight plus this."""
    is_per_head: bool = False

    @property
    def weight(self) -> Vector:
        return Vector(f"{self.name}.weight", self.size, is_per_head=self.is_per_head)

    @property
    def bias(self) -> Vector | None:
        return Vector(f"{self.name}.bias", self.size) if self.is_layer_norm else None

    def children(self) -> Iterator[Layer]:
        return filter(None, (self.weight, self.bias))

    def read(self, checkpoint: Checkpoint) -> tuple[Tensor, Tensor | None]:
        """The gain and the bias, in float32."""
        gain = self.weight.read(checkpoint).float() + self.offset
        return gain, self.bias.read(checkpoint).float() if self.bias else None

    def bind(self, loader: Loader) -> Operation:
        gain, bias = self.read(loader.checkpoint)
        return loader.backend.norm(gain, bias, self.epsilon, self.is_layer_norm)
