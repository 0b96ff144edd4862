"""A mixture of experts (MoE): many MLPs, of which a router picks a few for each token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from text_generation_server.backends.specs import RoutingSpec
from text_generation_server.layers.base import Forward, Layer
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.mlp import Mlp

if TYPE_CHECKING:
    from text_generation_server.layers.bind import Loader


@dataclass(frozen=True, eq=False)
class MoE(Layer):
    router: Linear
    routing: RoutingSpec
    experts: tuple[Mlp, ...]

    def bind(self, loader: Loader) -> Forward:
        """Every shard routes alike, and has the same slice of each expert."""
        backend = loader.backend
        router = loader.linear(loader.read_columns(self.router))
        experts = backend.experts((expert.read(loader) for expert in self.experts), self.routing)
        return lambda x, step: experts(x, backend.route(self.routing, router(x, step)))
