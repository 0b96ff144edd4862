"""What a GEMM kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from text_generation_server.backends.cuda.kernel import Case, Kernel

Gemm = Callable[[Tensor, Tensor], None]
"""(x, output): writes `x @ matrix + bias` to `output`, which may be some columns of a wider tensor.

`x` is [tokens, inputs] in the target's dtype. `output` has that dtype or float32.
"""


class GemmKernel(Kernel[Case], ABC):
    """One instance serves all matrices of an encoding, and owns their shared scratch space."""

    warm_up_token_counts: Sequence[int] = (1,)
    """GEMMs over these numbers of tokens compile all that a matrix will ever need."""

    @abstractmethod
    def bind(self, matrix: Case, bias: Tensor | None) -> Gemm:
        """Copies the weights to the device, in the kernel's own layout, and keeps no other copy."""
