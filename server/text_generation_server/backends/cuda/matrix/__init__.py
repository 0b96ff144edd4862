"""Products with a packed matrix."""

from text_generation_server.backends.cuda.kernel import MatrixKernel
from text_generation_server.backends.cuda.matrix.exllamav2_kernel import Exllamav2MatrixKernel
from text_generation_server.backends.cuda.matrix.torch_kernel import TorchMatrixKernel
from text_generation_server.backends.cuda.matrix.triton_kernel import TritonMatrixKernel

MATRIX_KERNELS: tuple[type[MatrixKernel], ...] = (
    Exllamav2MatrixKernel,
    TritonMatrixKernel,
    TorchMatrixKernel,
)
"""Best first. The last refuses nothing."""
