"""What all layers have in common: how the tree is walked, and what a forward pass gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.backends.cache import Cache, CacheSpec
    from text_generation_server.backends.specs import Batch, StateSpec
    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.distributed import DistributedInfo
    from text_generation_server.layers.rotary import Rope

L = TypeVar("L", bound="Layer")


@dataclass(frozen=True)
class Step:
    """All that a layer may read in one forward pass, besides its input."""

    batch: Batch
    caches: Mapping[str, Cache]
    """By the name of the layer."""
    cos_sin: Mapping[Rope, Tensor]
    lora_ids: Tensor | None = None
    """Each row's adapter. None if no adapter is loaded."""
    logits_lora_ids: Tensor | None = None
    per_layer_inputs: Tensor | None = None
    """Each row's per-layer embeddings, in a model that has them."""
    logits_per_layer_inputs: Tensor | None = None
    writes_cache_only: bool = False
    """Whether attention stops once it has stored the keys and values. Its output is then void."""

    def at_logits(self) -> Step:
        """The step for inputs that have only the rows of `batch.logits_indices`."""
        return replace(
            self, lora_ids=self.logits_lora_ids, per_layer_inputs=self.logits_per_layer_inputs
        )


Forward: TypeAlias = "Callable[[Tensor, Step], Tensor]"
"""A layer that has been bound to its weights and a backend."""


@dataclass(frozen=True, eq=False)
class Layer:
    def children(self) -> Iterator[Layer]:
        """The layers in this one's fields, in their order."""
        for field in fields(self):
            value = getattr(self, field.name)
            members = value if isinstance(value, tuple) else (value,)
            yield from (member for member in members if isinstance(member, Layer))

    def walk(self, kind: type[L]) -> Iterator[L]:
        """This layer and all below it that are of one class, depth first."""
        if isinstance(self, kind):
            yield self
        for child in self.children():
            yield from child.walk(kind)

    def cache_specs(self, shard: DistributedInfo) -> dict[str, CacheSpec]:
        """The KV caches of this layer and those below it in one shard, by their names."""
        specs = (child.cache_specs(shard) for child in self.children())
        return {name: spec for each in specs for name, spec in each.items()}

    def state_specs(self, shard: DistributedInfo) -> dict[str, StateSpec]:
        """Their recurrent states likewise. `Step.caches` has both kinds."""
        specs = (child.state_specs(shard) for child in self.children())
        return {name: spec for each in specs for name, spec in each.items()}


@dataclass(frozen=True, eq=False)
class Vector(Layer):
    """A tensor with one axis, which is never quantized."""

    name: str
    length: int
    is_optional: bool = False
    is_per_head: bool = False
    """Whether it applies to each head, so that a checkpoint may store a copy for each."""

    def is_used(self, checkpoint: Checkpoint) -> bool:
        return not self.is_optional or checkpoint.has(self.name)

    def read(self, checkpoint: Checkpoint) -> Tensor:
        """In the type that it is stored in."""
        if self.is_per_head:
            return checkpoint.common_row(self.name, self.length)
        return checkpoint.tensor(self.name, (self.length,))
