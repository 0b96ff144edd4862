"""What attention and the recurrent layers have in common: they mix a sequence's tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from text_generation_server.distributed import DistributedInfo
from text_generation_server.layers.base import Forward, Layer, Step
from text_generation_server.layers.linear import Linear

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.layers.bind import Columns, Loader, Projection


@dataclass(frozen=True, eq=False)
class Mixer(Layer, ABC):
    """`out_proj(mix(in_proj(x)))`, where each shard mixes some of the heads or channels."""

    name: str
    _: KW_ONLY
    in_proj: tuple[Linear, ...]
    """The matrices that read the layer's input. Their outputs are laid side by side."""
    out_proj: Linear
    logits_rows_only: bool = False
    """Whether the output has only the rows of `logits_indices`. All rows are still mixed."""

    def bind(self, loader: Loader) -> Forward:
        """The result is this shard's term of the output, for an all-reduce to add up."""
        backend = loader.backend
        in_proj, mix = loader.linear(*self.read_in_proj(loader)), self.bind_mix(loader)
        out_proj = loader.row_parallel(self.out_proj, self.mix_widths(loader.shard))

        def forward(x: Tensor, step: Step) -> Tensor:
            mixed = mix(in_proj(x, step), step)
            if step.writes_cache_only:
                return mixed
            if self.logits_rows_only:
                mixed, step = backend.select_outputs(mixed, step.batch), step.at_logits()
            return out_proj(mixed, step)

        return forward

    def read_in_proj(self, loader: Loader) -> list[Projection]:
        return list(map(loader.read_columns, self.in_proj, self.in_columns(loader.shard)))

    @abstractmethod
    def in_columns(self, shard: DistributedInfo) -> list[Columns]:
        """The shard's columns of each of `in_proj`, in the order that the mix wants them."""

    @abstractmethod
    def bind_mix(self, loader: Loader) -> Forward:
        """What lies between the projections."""

    @abstractmethod
    def mix_widths(self, shard: DistributedInfo) -> list[int]:
        """The width of the mix's output in every shard."""
