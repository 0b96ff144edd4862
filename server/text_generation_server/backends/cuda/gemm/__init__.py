"""Matrix multiplication (GEMM), with a table of the kernels for each weight encoding."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import CublasGemm
from text_generation_server.backends.cuda.gemm.exllamav2_kernel import Exllamav2Gemm
from text_generation_server.backends.cuda.gemm.torch_kernel import TorchGemm
from text_generation_server.backends.cuda.gemm.triton_kernel import TritonGemm
from text_generation_server.weights import DenseWeight, PackedWeight


class EncodingKernels(NamedTuple):
    """How the GPU multiplies by one weight encoding."""

    job: str
    """What the log calls such matrices."""
    kernels: Sequence[type[GemmKernel[Any]]]
    """The best comes first, and the last refuses nothing."""
    variant: Callable[[Any], Hashable] = lambda _: None
    """Matrices of one variant and shape run the same code, so they share one self-check."""
    obeys_flag: bool = False
    """Whether --matrix-kernel chooses among the kernels."""


def _packed_variant(matrix: PackedWeight) -> Hashable:
    scales = matrix.scales.dtype if isinstance(matrix.scales, Tensor) else "coded"
    return matrix.groups, scales, matrix.zeros is None, matrix.permutation is None


GEMM_KERNELS = {
    PackedWeight.encoding: EncodingKernels(
        "quantized matrices", (Exllamav2Gemm, TritonGemm, TorchGemm), _packed_variant, True
    ),
    DenseWeight.encoding: EncodingKernels("dense matrices", (CublasGemm,)),
}
