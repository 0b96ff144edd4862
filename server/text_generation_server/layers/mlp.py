"""The feed-forward half of a block."""

from collections.abc import Sequence

from torch import Tensor

from text_generation_server.backends.base import Activation, Backend, Mlp, Nonlinearity
from text_generation_server.checkpoint import Config
from text_generation_server.distributed.partition import partition_features
from text_generation_server.layers.linear import Adaptable, Linear, side_by_side
from text_generation_server.layers.projection import Projection, StoredProjection

# By their names in transformers. The three tanh forms differ only in rounding.
_NONLINEARITIES: dict[str, Nonlinearity] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_nonlinearity(config: Config, key: str) -> Nonlinearity:
    name = config.text(key)
    if name not in _NONLINEARITIES:
        raise config.invalid(key, f"one of {', '.join(_NONLINEARITIES)}")
    return _NONLINEARITIES[name]


def feed_forward(
    backend: Backend,
    inputs: Sequence[StoredProjection],
    kind: Nonlinearity,
    down: StoredProjection,
    factors: Tensor | None = None,
) -> Adaptable:
    """`down(kind(gate(x)) * up(x) * factors)`, or with one input projection no gate.

    A shard takes some of down's stored rows, and computes their term for `all_reduce` to add up.
    """
    if not any(projection.updates for projection in (*inputs, down)):
        mlp = backend.mlp(*read_mlp(backend, inputs, kind, down, factors))
        return lambda x, _: mlp(x)
    own_inputs, activation, own_down = _read_share(backend, inputs, kind, down, factors)
    expand, reduce = Linear(backend, *own_inputs), Linear(backend, own_down)
    activate = backend.activation(activation)
    return lambda x, adapters: reduce(activate(expand(x, adapters)), adapters)


def read_mlp(
    backend: Backend,
    inputs: Sequence[StoredProjection],
    kind: Nonlinearity,
    down: StoredProjection,
    factors: Tensor | None = None,
) -> Mlp:
    """This shard's weights for a `feed_forward` that no adapter changes."""
    own_inputs, activation, own_down = _read_share(backend, inputs, kind, down, factors)
    return Mlp(side_by_side(backend, own_inputs), activation, side_by_side(backend, [own_down]))


def _read_share(
    backend: Backend,
    inputs: Sequence[StoredProjection],
    kind: Nonlinearity,
    down: StoredProjection,
    factors: Tensor | None,
) -> tuple[list[Projection], Activation, Projection]:
    order = down.input_order()
    stored_rows = down.inputs if order is None else len(order)
    rows = partition_features(stored_rows, backend.group.size)[backend.group.rank]
    # What lies between is elementwise, so down's permutation can be applied once, to the columns
    # that feed it, and not to every token.
    columns = slice(rows.start, rows.stop) if order is None else order[rows.start : rows.stop]
    activation = Activation(kind, len(inputs) == 2, None if factors is None else factors[columns])
    return [each.read_columns(columns) for each in inputs], activation, down.read_rows(rows)
