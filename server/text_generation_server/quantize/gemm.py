"""The quantizer's float32 GEMM.

On x86, torch multiplies with MKL. On AMD processors with AVX-512, oneDNN is up to three times as
fast, whereas with AVX2 it is a little slower. torch ships both, but uses oneDNN for float32 only
in compiled code, through the operator below.
"""

from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_PRODUCTS = 1 << 23
"""Below this many multiplications, oneDNN's set-up takes longer than it saves."""


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, for [..., inputs] and [inputs, outputs]. Gradients reach only `x`."""
    if not _suits_onednn(x, weight):
        return x @ weight
    product: Tensor = _OneDnnMatmul.apply(x, weight)
    return product


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, for matrices. MKL does this without a copy or a temporary."""
    if _suits_onednn(left, right):
        total += matmul(left, right)
    else:
        total.addmm_(left, right)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_large = x.numel() * weight.shape[1] >= _LEAST_PRODUCTS
    return _HAS_ONEDNN and _HAS_AVX512 and x.is_cpu and is_large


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
