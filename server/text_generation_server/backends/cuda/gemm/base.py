"""What a GEMM kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import TypeVar

from torch import Tensor

from text_generation_server.backends.cuda.kernel import Kernel
from text_generation_server.backends.cuda.operand import Operand, OperandFormat
from text_generation_server.weights import Weight

Matrix = TypeVar("Matrix", bound=Weight)

Gemm = Callable[[Tensor, Tensor], None]
"""(x, output): writes `x @ matrix + bias` to `output`, which may be some columns of a wider tensor.

`x` is [tokens, inputs] in the target's dtype. `output` has that dtype or float32.
"""


class OperandGemm(ABC):
    """A `Gemm` that first rewrites its input. The input's producer can save it that launch."""

    @abstractmethod
    def operand_format(self, tokens: int) -> OperandFormat: ...

    @abstractmethod
    def multiply(self, operand: Operand, output: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, output: Tensor) -> None: ...


class GemmKernel(Kernel[Matrix], ABC):
    """One instance serves all matrices of an encoding, and owns their shared scratch space."""

    warm_up_token_counts: Sequence[int] = (1,)
    """GEMMs over these numbers of tokens compile all that a matrix will ever need."""

    @abstractmethod
    def bind(self, matrix: Matrix, bias: Tensor | None) -> Gemm:
        """Copies the weights to the device, in the kernel's own layout, and keeps no other copy."""

    def bind_together(self, matrices: Sequence[Matrix], bias: Tensor | None) -> Gemm:
        """The GEMM of matrices side by side, for which their encoding's `shares_launch` holds."""
        parts = [
            (self.bind(matrix, None if bias is None else bias[columns]), columns)
            for matrix, columns in zip(matrices, side_by_side(matrices), strict=True)
        ]

        def gemm(x: Tensor, output: Tensor) -> None:
            for part, columns in parts:
                part(x, output[:, columns])

        return gemm


def side_by_side(matrices: Sequence[Weight]) -> list[slice]:
    """The columns of each matrix."""
    edges = accumulate((matrix.out_features for matrix in matrices), initial=0)
    return list(starmap(slice, pairwise(edges)))
