"""The feed-forward half of a block."""

from collections.abc import Sequence

from torch import Tensor

from text_generation_server.backends.base import Activation, Backend, Nonlinearity, Operation
from text_generation_server.checkpoint import Config
from text_generation_server.layers.linear import StoredProjection, side_by_side
from text_generation_server.sharding.cuts import deal_features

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


def read_nonlinearity(config: Config, key: str, default: str) -> Nonlinearity:
    name = config.text(key, default)
    if name not in _NONLINEARITIES:
        raise config.invalid(key, f"one of {', '.join(_NONLINEARITIES)}")
    return _NONLINEARITIES[name]


def feed_forward(
    backend: Backend,
    inputs: Sequence[StoredProjection],
    kind: Nonlinearity,
    down: StoredProjection,
    factors: Tensor | None = None,
) -> Operation:
    """`down(kind(gate(x)) * up(x) * factors)`, or with one input projection no gate.

    A shard takes some of down's stored rows, and computes their term for `all_reduce` to add up.
    """
    order = down.input_order()
    stored_rows = down.inputs if order is None else len(order)
    rows = deal_features(stored_rows, backend.group.size)[backend.group.rank]
    # What lies between is elementwise, so down's permutation can be applied once, to the columns
    # that feed it, and not to every token.
    columns = slice(rows.start, rows.stop) if order is None else order[rows.start : rows.stop]
    up = side_by_side(backend, [projection.read_columns(columns) for projection in inputs])
    activation = Activation(kind, len(inputs) == 2, None if factors is None else factors[columns])
    return backend.mlp(up, activation, side_by_side(backend, [down.read_rows(rows)]))
