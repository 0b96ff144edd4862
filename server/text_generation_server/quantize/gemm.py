"""The quantizer's float32 GEMM.

On x86, torch multiplies with MKL, which is up to three times slower on AMD processors than oneDNN.
torch ships both, but uses oneDNN for float32 only in compiled code, through the operator below.
"""

import platform
from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
_LEAST_PRODUCTS = 1 << 23
"""Below this many multiplications, oneDNN's set-up takes longer than it saves."""


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, for [..., inputs] and [inputs, outputs]. Gradients reach only `x`."""
    if not (_HAS_ONEDNN and x.is_cpu and x.numel() * weight.shape[1] >= _LEAST_PRODUCTS):
        return x @ weight
    product: Tensor = _OneDnnMatmul.apply(x, weight)
    return product


class _OneDnnMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # With gaps between its rows, a weight takes a reference kernel, a thousand times slower.
        ctx.weight = weight = weight if weight.T.is_contiguous() else weight.contiguous()
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight.T, None, "none", [], "")
        return product

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return matmul(gradients[0], ctx.weight.T), None
