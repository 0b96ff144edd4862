"""The GEMM of dense or dequantized weights, which torch hands to cuBLAS."""

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.weights import DenseWeight

DENSE_BYTES = 160 << 20
"""The size of the buffer that long prefills dequantize into. Any projection of a 7B model fits."""


class CublasGemm(GemmKernel[DenseWeight]):
    name = "cuBLAS"
    warm_up_token_counts = (1, 17)

    def bind(self, matrix: DenseWeight, bias: Tensor | None) -> Gemm:
        weight, bias = self.target.dense(matrix), self.target.floats(bias)

        def gemm(x: Tensor, output: Tensor) -> None:
            dense_gemm(x, weight, output)
            if bias is not None:
                output += bias

        return gemm


def dense_gemm(x: Tensor, weight: Tensor, output: Tensor) -> None:
    """Writes `x @ weight.T`. A float32 `output` is never rounded to the type of `x` on the way."""
    if output.dtype == x.dtype:
        torch.mm(x, weight.T, out=output)
    elif x.is_cuda:
        torch.mm(x, weight.T, out_dtype=output.dtype, out=output)
    else:  # Only cuBLAS can give a result that is wider than the operands.
        torch.mm(x.float(), weight.float().T, out=output)
