"""What a kernel for routed products provides.

A *member* is one expert or one adapter. A *slot* is one choice of one row, and has a row of output.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import Weight


class Piece(NamedTuple):
    """One matrix of a member, and where its inputs and its outputs begin."""

    matrix: Weight
    first_column: int
    first_input: int = 0
    """Only a dense matrix may skip inputs."""

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.matrix.out_features)

    @property
    def inputs(self) -> slice:
        return slice(self.first_input, self.first_input + self.matrix.in_features)


class RoutedWeights(NamedTuple):
    members: Sequence[Sequence[Piece]]
    """A member may have no piece. Those of one member share no column."""
    inputs: int
    dtype: torch.dtype
    """Of the output."""
    adds: bool = False
    """Whether products are added to the output, which is then float32."""

    @property
    def pieces(self) -> list[Piece]:
        return [piece for member in self.members for piece in member]

    @property
    def width(self) -> int:
        return max(piece.first_column + piece.matrix.out_features for piece in self.pieces)


class Routes(NamedTuple):
    """Slots sorted by member, on the device. No shape depends on what was chosen."""

    choices: Tensor
    """[slots]: each one's member. One that is past the last member is left out."""
    order: Tensor
    """int64 [slots]: those of member 0, then those of member 1, and so on."""
    starts: Tensor
    """int32 [members + 1]: where in `order` each member's begin."""

    @classmethod
    def of(cls, choices: Tensor, members: int) -> "Routes":
        ranked, order = choices.sort(stable=True)
        bounds = torch.arange(members + 1, dtype=choices.dtype, device=choices.device)
        return cls(choices, order, torch.searchsorted(ranked, bounds, out_int32=True))


RoutedProduct = Callable[[Tensor, Routes, Tensor], None]
"""(x, routes, output): multiplies each slot's input by the pieces of its member, and no other's.

`x` is contiguous, in the target's dtype, and has one row for every so many slots in turn. What no
piece covers in `output` stays as it is.
"""


class RoutedKernel(ABC):
    name: ClassVar[str]
    capturable: ClassVar[bool] = True
    """Only the last resort may read values on the host, which rules out graphs."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def refusal(self, weights: RoutedWeights) -> str | None:
        """Why it cannot multiply by `weights`, or None if it can."""

    @abstractmethod
    def bind(self, weights: RoutedWeights) -> RoutedProduct:
        """Copies the weights to the device, in the kernel's own layout, and keeps no other copy."""

    @abstractmethod
    def warm_up_slot_counts(self, members: int) -> Sequence[int]:
        """Products for that many slots compile all that it will ever need."""
