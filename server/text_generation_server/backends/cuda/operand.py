"""A GEMM's input in the form that its kernel reads, which the operation before it can write.

Tensor cores multiply in float16, since packed weights become float16 in the fewest instructions.
Each row is first divided by a power of two that brings it into float16's range, and the GEMM
multiplies its float32 sums by the same. So the input keeps the range of bfloat16.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

LARGEST_EXPONENT = 14
"""A scaled row's largest magnitude is below 2 ** (this + 1), which is half of float16's limit."""


class Operand(NamedTuple):
    values: Tensor
    """[tokens, rows], contiguous."""
    scales: Tensor | None
    """float32 [tokens]: what each token's values were divided by."""

    def unscaled(self) -> Tensor:
        return self.values if self.scales is None else self.values * self.scales[:, None]


class OperandFormat(NamedTuple):
    order: Tensor
    """int32 [rows]: the input that each row holds, or -1 for a zero. The rows are whole steps."""
    dtype: torch.dtype
    is_scaled: bool

    def empty(self, tokens: int) -> Operand:
        values = self.order.new_empty((tokens, self.order.shape[-1]), dtype=self.dtype)
        scales = self.order.new_empty(tokens, dtype=torch.float32) if self.is_scaled else None
        return Operand(values, scales)

    def convert(self, x: Tensor) -> Operand:
        """In plain torch. Triton's kernels do the same through `operand_jit.py`."""
        rows = functional.pad(x.float(), (1, 0)).index_select(1, self.order + 1)
        if not self.is_scaled:
            return Operand(rows.to(self.dtype), None)
        _, exponents = rows.abs().amax(dim=1).nan_to_num().frexp()
        scales = (exponents - 1 - LARGEST_EXPONENT).clamp_(min=-126).float().exp2_()
        return Operand((rows / scales[:, None]).to(self.dtype), scales)
