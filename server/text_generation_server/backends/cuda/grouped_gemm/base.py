"""What a grouped GEMM kernel provides.

The output has a row for each pair of a token and one of its `top_k` experts. LoRA uses the same
kernels, with the adapters as the experts and a `top_k` of 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import Gemm
from text_generation_server.backends.cuda.kernel import Kernel
from text_generation_server.weights import Weight


class ExpertMatrix(NamedTuple):
    """One of an expert's matrices, and where its outputs and its inputs begin."""

    weight: Weight
    first_column: int
    first_input: int = 0
    """Only a dense matrix may skip inputs."""

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.weight.out_features)

    @property
    def inputs(self) -> slice:
        return slice(self.first_input, self.first_input + self.weight.in_features)


class GroupedWeights(NamedTuple):
    experts: Sequence[Sequence[ExpertMatrix]]
    """An expert may have no matrix. The matrices of one expert share no column."""
    inputs: int
    output_dtype: torch.dtype
    accumulates: bool = False
    """Whether the result is added to the output, which must then be float32."""
    bind_plain: Callable[[Weight], Gemm] | None = None
    """Gives one matrix the best GEMM of its encoding, for a kernel that runs experts in turn."""

    @property
    def matrices(self) -> list[ExpertMatrix]:
        return [matrix for expert in self.experts for matrix in expert]

    @property
    def width(self) -> int:
        return max(matrix.first_column + matrix.weight.out_features for matrix in self.matrices)


class SortedPairs(NamedTuple):
    """The token-expert pairs, sorted by expert on the device. No shape depends on the routing."""

    expert_ids: Tensor
    """[pairs], unsorted. A pair whose id is past the last expert is skipped."""
    order: Tensor
    """int64 [pairs]: the pairs of expert 0, then those of expert 1, and so on."""
    starts: Tensor
    """int32 [experts + 1]: where in `order` each expert's pairs begin."""

    @property
    def num_experts(self) -> int:
        return len(self.starts) - 1

    @classmethod
    def of(cls, expert_ids: Tensor, num_experts: int) -> Self:
        ranked, order = expert_ids.sort(stable=True)
        bounds = torch.arange(num_experts + 1, dtype=expert_ids.dtype, device=expert_ids.device)
        return cls(expert_ids, order, torch.searchsorted(ranked, bounds, out_int32=True))


GroupedGemm = Callable[[Tensor, SortedPairs, Tensor], None]
"""(x, pairs, output): multiplies each pair's input by the matrices of its expert, and no others.

`x` is contiguous and in the target's dtype. It has a row for each token, or for each pair. The
parts of `output` that no matrix covers stay as they are.
"""


class GroupedGemmKernel(Kernel[GroupedWeights], ABC):
    @abstractmethod
    def bind(self, weights: GroupedWeights) -> GroupedGemm:
        """Copies the weights to the device, in the kernel's own layout, and keeps no other copy."""

    def warm_up_pair_counts(self, num_experts: int) -> Sequence[int]:
        """GEMMs over these numbers of pairs compile all that the weights will ever need."""
        return (1,)
