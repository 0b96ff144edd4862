"""How much each token counts in a Hessian. All weights here multiply `outer(x, x)`."""

import torch
from torch import Tensor

_POWER = 0.5
"""A token's weight is this power of its gradient's energy. With 1, too few tokens would count."""
_ENERGY_CAP = 1000
_LEADING_POSITIONS = 8
_TINY = 1e-30


def from_gradients(x: Tensor, energies: Tensor) -> Tensor:
    """[positions], for a window's inputs `x` whose gradients have these `energies`."""
    return capped(x, ((energies + _TINY) / (_median(energies) + _TINY)).clamp(1e-4, 1e8) ** _POWER)


def by_position(weights: Tensor) -> Tensor:
    """Reduces [windows, positions] to [positions], which suit windows without gradients too.

    The first few tokens can matter far more than the rest, because all others attend to them.
    """
    leading, rest = weights.mean(0).tensor_split([_LEADING_POSITIONS])
    return torch.cat([leading, rest.mean().expand_as(rest)])


def capped(x: Tensor, weights: Tensor) -> Tensor:
    """Lets no token add more than `_ENERGY_CAP` median ones to the Hessian's trace.

    A few tokens' activations can be a thousand times the others', and would swamp the damping.
    """
    traces = weights * x.flatten(0, -2).square().sum(1)
    return weights / (traces / (_ENERGY_CAP * _median(traces))).nan_to_num(1, posinf=1).clamp(min=1)


def _median(x: Tensor) -> Tensor:
    return x.sort().values[len(x) // 2]
