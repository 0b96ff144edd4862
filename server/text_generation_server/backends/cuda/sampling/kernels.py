"""The kernels that truncate a distribution."""

from abc import ABC, abstractmethod

from torch import Tensor

from text_generation_server.backends.cuda.kernel import Kernel
from text_generation_server.backends.cuda.sampling import truncation_jit
from text_generation_server.backends.cuda.sampling.truncation import (
    Rule,
    truncate_by_sorting,
)

# A row has one multiprocessor to itself, so it takes the most warps that a program can have.
_WARPS = 32
TILE = 8192


class TruncationKernel(Kernel[None], ABC):
    @abstractmethod
    def truncate(self, logits: Tensor, rule: Rule, settings: Tensor) -> None:
        """See `Truncate`."""


class TritonTruncation(TruncationKernel):
    """One launch, which sorts nothing and allocates nothing."""

    name = "triton"

    def truncate(self, logits: Tensor, rule: Rule, settings: Tensor) -> None:
        assert logits.stride(1) == settings.stride(1) == 1
        truncation_jit.truncate[(settings.shape[1],)](
            logits, logits.stride(0), logits.shape[1], *settings, rule, TILE, num_warps=_WARPS
        )


class TorchTruncation(TruncationKernel):
    name = "torch"

    def truncate(self, logits: Tensor, rule: Rule, settings: Tensor) -> None:
        truncate_by_sorting(logits, rule, settings)


TRUNCATION_KERNELS = (TritonTruncation, TorchTruncation)
"""The best comes first."""
