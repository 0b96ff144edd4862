"""A mixture of experts: many MLPs, of which a router picks a few for each token."""

from collections.abc import Iterator
from dataclasses import dataclass

from text_generation_server.backends.base import Backend, Mlp, Nonlinearity
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.layers.linear import Adaptable, Linear
from text_generation_server.layers.mlp import read_mlp
from text_generation_server.layers.projection import StoredProjection


@dataclass(frozen=True)
class Routing:
    """One layer's mixture, as its family describes it."""

    module: str
    projections: tuple[str, str, str]
    """What an expert calls its gate, up and down projections."""
    count: int
    chosen: int
    renormalize: bool
    inner: int

    @property
    def router(self) -> str:
        return f"{self.module}.gate"

    def experts(self) -> Iterator[list[str]]:
        """The modules of each."""
        for index in range(self.count):
            yield [f"{self.module}.experts.{index}.{name}" for name in self.projections]


def mixture(
    backend: Backend, routing: Routing, router: StoredProjection, kind: Nonlinearity
) -> Adaptable:
    """Every shard makes the same choices, and has the same part of each expert."""
    score = Linear(backend, router.read())
    mlps = _read_experts(backend, router.checkpoint, routing, router.inputs, kind)
    experts = backend.experts(mlps, routing.chosen, routing.renormalize)
    return lambda x, adapters: experts(x, score(x, adapters))


def _read_experts(
    backend: Backend, checkpoint: Checkpoint, routing: Routing, hidden: int, kind: Nonlinearity
) -> Iterator[Mlp]:
    for *gate_and_up, down in routing.experts():
        inputs = [StoredProjection(checkpoint, m, hidden, routing.inner) for m in gate_and_up]
        output = StoredProjection(checkpoint, down, routing.inner, hidden)
        yield read_mlp(backend, inputs, kind, output)
