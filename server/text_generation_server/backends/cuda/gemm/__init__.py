"""Matrix multiplication (GEMM), with a table of the kernels for each weight encoding."""

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import CublasGemm
from text_generation_server.backends.cuda.gemm.exllamav2_kernel import Exllamav2Gemm
from text_generation_server.backends.cuda.gemm.format import Format
from text_generation_server.backends.cuda.gemm.torch_kernel import TorchGemm
from text_generation_server.backends.cuda.gemm.trellis_kernel import TritonTrellisGemm
from text_generation_server.backends.cuda.gemm.trellis_stack import launch_key
from text_generation_server.backends.cuda.gemm.trellis_torch_kernel import TorchTrellisGemm
from text_generation_server.backends.cuda.gemm.triton_kernel import TritonGemm
from text_generation_server.weights import DenseWeight, PackedWeight, TrellisWeight, Weight
from text_generation_server.weights.base import shares_permutation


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
    shares_launch: Callable[[Any, Any], bool] = lambda *_: False
    """Whether a kernel may be given two neighbouring matrices together."""


def _packed_variant(matrix: PackedWeight) -> Hashable:
    scales = matrix.scales
    storage = scales.dtype if isinstance(scales, Tensor) else type(scales).__name__
    return matrix.groups, storage, Format.of(matrix), matrix.permutation is None


def _packed_share_launch(first: PackedWeight, second: PackedWeight) -> bool:
    return shares_permutation(first, second) and Format.of(first) == Format.of(second)


GEMM_KERNELS = {
    PackedWeight.encoding: EncodingKernels(
        "quantized matrices",
        # With tensor cores, Triton's kernel takes fewer instructions than exllamav2's at any batch.
        (TritonGemm, Exllamav2Gemm, TorchGemm),
        _packed_variant,
        obeys_flag=True,
        shares_launch=_packed_share_launch,
    ),
    TrellisWeight.encoding: EncodingKernels(
        "trellis matrices",
        (TritonTrellisGemm, TorchTrellisGemm),
        launch_key,
        obeys_flag=True,
        shares_launch=lambda first, second: launch_key(first) == launch_key(second),
    ),
    DenseWeight.encoding: EncodingKernels("dense matrices", (CublasGemm,)),
}


def launch_groups(matrices: Sequence[Weight]) -> list[list[Weight]]:
    """Cuts the matrices into the runs that one kernel can multiply together."""
    groups = [[matrices[0]]]
    for previous, matrix in pairwise(matrices):
        is_alike = matrix.encoding == previous.encoding
        if is_alike and GEMM_KERNELS[matrix.encoding].shares_launch(previous, matrix):
            groups[-1].append(matrix)
        else:
            groups.append([matrix])
    return groups
