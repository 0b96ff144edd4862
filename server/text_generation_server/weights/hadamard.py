"""The orthonormal Walsh-Hadamard transform of 128 points, which is its own inverse."""

import math
from functools import cache

import torch
from torch import Tensor

HADAMARD_SIZE = 128


def hadamard(x: Tensor, dim: int = -1) -> Tensor:
    """float32: each run of 128 values along `dim`, times `(-1)^popcount(i & j) / sqrt(128)`."""
    runs = torch.unflatten(x.float().movedim(dim, -1), -1, (-1, HADAMARD_SIZE))
    return (runs @ _matrix(x.device)).flatten(-2).movedim(-1, dim)


@cache
def _matrix(device: torch.device) -> Tensor:
    signs = torch.ones(1, 1)
    while len(signs) < HADAMARD_SIZE:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return (signs / math.sqrt(HADAMARD_SIZE)).to(device)
