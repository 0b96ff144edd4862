"""The feed-forward half of a block."""

from collections.abc import Sequence

from torch import Tensor

from text_generation_server.backends.base import Activation, Backend, Nonlinearity, Operation
from text_generation_server.checkpoint import Config
from text_generation_server.layers.linear import Projection, side_by_side
from text_generation_server.matrix import PackedMatrix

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
    inputs: Sequence[Projection],
    kind: Nonlinearity,
    down: Projection,
    factors: Tensor | None = None,
) -> Operation:
    """`down(kind(gate(x)) * up(x) * factors)`, or with one input projection no gate."""
    # What lies between is elementwise, so down's permutation can be applied once, to the columns
    # that feed it, and not to every token.
    if isinstance(down.matrix, PackedMatrix) and (order := down.matrix.permutation) is not None:
        inputs = [projection.select_outputs(order) for projection in inputs]
        factors = None if factors is None else factors[order]
        down = Projection(down.matrix.without_permutation(), down.bias)
    activation = Activation(kind, len(inputs) == 2, factors)
    return backend.mlp(side_by_side(backend, inputs), activation, side_by_side(backend, [down]))
