"""Products with unquantized matrices, which torch hands to cuBLAS."""

from typing import ClassVar

import torch
from torch import Tensor

from text_generation_server.backends.cuda.kernel import Product
from text_generation_server.backends.cuda.matrix.dense import multiply_dense


class DenseKernel:
    name: ClassVar[str] = "cuBLAS"

    def bind(self, weight: Tensor, bias: Tensor | None) -> Product:
        """`weight` is [outputs, inputs], on the device, and is not copied."""
        bias = None if bias is None else bias.to(weight.device, torch.float32)

        def multiply(x: Tensor, output: Tensor) -> None:
            multiply_dense(x, weight, output)
            if bias is not None:
                output += bias

        return multiply
