"""The product with weights that have been dequantized."""

import torch
from torch import Tensor

DENSE_BYTES = 160 << 20
"""The buffer that long prefills dequantize into. It holds any one projection of a 7B model."""


def multiply_dense(x: Tensor, weight: Tensor, output: Tensor) -> None:
    """Writes `x @ weight.T`. A float32 `output` never passes through the type of `x`."""
    if output.dtype == x.dtype:
        torch.mm(x, weight.T, out=output)
    elif x.is_cuda:
        torch.mm(x, weight.T, out_dtype=output.dtype, out=output)
    else:  # Only cuBLAS has a result that is wider than the operands.
        torch.mm(x.float(), weight.float().T, out=output)
