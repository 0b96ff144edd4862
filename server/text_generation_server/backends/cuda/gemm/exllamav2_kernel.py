"""The GEMM of packed weights through exllamav2's extension, where that is installed.

Few tokens go through its fused kernel. For more, it reconstructs the weights in float16 for cuBLAS.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm import exllamav2_tensors
from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import DENSE_BYTES, dense_gemm
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import CodedScales, PackedWeight

VERSION = "0.3.2"
"""The extension is not a public interface, so only the release that this code follows is used."""

_PREBUILT_EXTENSION = "exllamav2_ext"
_TUNED_TOKENS = (1, 2, 3, 4)
_TUNING_CALLS = 201
_HEADROOM = 16
"""The fused kernel sums in float16, so for a float32 output its inputs are divided by this."""


def max_fused_tokens(capability: tuple[int, int]) -> int:
    """The most tokens for which the fused kernel should beat reconstruction and cuBLAS.

    The fused kernel has no tensor cores, and issues 9.8 instructions a weight for every 4 tokens.
    The other way is bound by memory: a 4-bit weight is read, then written and read as float16,
    which moves 4.5 bytes. At a card's peak rates the two take equally long at 18 tokens on an A100
    or an H100, 23 on a T4, 54 on an A10G and 76 on an RTX 4090. Those are upper bounds, as they
    leave out the fused kernel's atomic adds, and that small matrices are reconstructed into L2. So
    cards like the last two keep exllamav2's own limit of 32.
    """
    return 32 if capability in ((8, 6), (8, 9), (12, 0)) else 16


class Exllamav2Gemm(GemmKernel[PackedWeight]):
    name = "exllamav2"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._fused_tokens = max_fused_tokens(target.capability)
        self.warm_up_token_counts = (1, self._fused_tokens, self._fused_tokens + 1)
        self._dense_values = DENSE_BYTES // torch.float16.itemsize
        self._tuned_shapes: set[tuple[int, int]] = set()

    def refusal(self, matrix: PackedWeight) -> str | None:
        if self._installation_problem is not None:
            return self._installation_problem
        if self.target.device.type != "cuda":
            return "it needs a GPU"
        if self.target.dtype != torch.float16:
            return "it computes only in float16"
        return exllamav2_tensors.refusal(matrix)

    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Gemm:
        gathered, order = None, matrix.permutation
        # exllamav2 permutes the inputs itself only if each has exactly one stored row. That fails
        # for a shard's rows of a permuted matrix, and for padded groups.
        if order is not None and not len(order) == len(torch.unique(order)) == matrix.in_features:
            gathered, matrix = order.to(self.target.device), matrix.without_permutation()
        extension, bias = _import_extension(), self.target.floats(bias)
        parts = [
            _QMatrix(extension, matrix, bias, columns, self._dense)
            for columns in exllamav2_tensors.column_ranges(matrix, self._dense_values)
        ]
        if isinstance(matrix.scales, CodedScales):
            for part in parts:
                self._finish_tuning(part)
        return partial(self._gemm, parts, gathered)

    @cached_property
    def _installation_problem(self) -> str | None:
        try:
            installed = importlib.metadata.version("exllamav2")
        except importlib.metadata.PackageNotFoundError:
            return "it is not installed"
        if installed.partition("+")[0] != VERSION:
            return f"version {installed} is installed, not {VERSION}"
        has_compiler = shutil.which("nvcc") or "CUDA_HOME" in os.environ
        if not importlib.util.find_spec(_PREBUILT_EXTENSION) and not has_compiler:
            return "its extension is not prebuilt, and there is no nvcc; run deploy/install-extras"
        return None

    @cached_property
    def _dense(self) -> Tensor:
        return torch.empty(self._dense_values, dtype=torch.float16, device=self.target.device)

    def _finish_tuning(self, part: "_QMatrix") -> None:
        """The EXL2 kernel autotunes each shape by waiting for the GPU, which a graph forbids."""
        if part.shape in self._tuned_shapes:
            return
        for tokens in _TUNED_TOKENS:
            x, result = (self._dense.new_zeros(tokens, size) for size in part.shape)
            for _ in range(_TUNING_CALLS):
                part.launch_fused(x, result)
        self._tuned_shapes.add(part.shape)

    def _gemm(
        self, parts: Sequence["_QMatrix"], gathered: Tensor | None, x: Tensor, output: Tensor
    ) -> None:
        if not len(x):
            return
        if gathered is not None:
            x = x.index_select(1, gathered)
        if len(x) > self._fused_tokens:
            for part in parts:
                part.through_cublas(x, output[:, part.columns])
            return
        headroom = 1 if output.dtype == x.dtype else _HEADROOM
        x = (x if headroom == 1 else x / headroom).contiguous()
        for part in parts:
            part.fused(x, output[:, part.columns], headroom)


class _QMatrix:
    """A range of a matrix's columns, as one handle of the extension.

    The bias stays out of the handle: it would not shrink with the inputs, and costs a launch there
    as well.
    """

    def __init__(
        self,
        extension: Any,
        matrix: PackedWeight,
        bias: Tensor | None,
        columns: slice,
        dense: Tensor,
    ) -> None:
        self.columns = columns
        self._extension = extension
        # The handle has only the addresses of these tensors.
        self._tensors = exllamav2_tensors.prepare(matrix.select_columns(columns), dense.device)
        rows, padded_width = self.shape = matrix.stored_rows, self._tensors.q_weight.shape[1]
        self._dense = dense[: rows * padded_width].view(self.shape)
        self._bias = None if bias is None else bias[columns]
        self._addend = torch.zeros(1, device=dense.device) if self._bias is None else self._bias
        self._handle = extension.make_q_matrix(*self._tensors, 0)
        weakref.finalize(self, extension.free_q_matrix, self._handle)

    def fused(self, x: Tensor, output: Tensor, factor: int) -> None:
        """Writes `x @ weights * factor + bias`."""
        width = output.shape[1]
        is_whole = output.is_contiguous() and width == self.shape[1] and output.data_ptr() % 16 == 0
        if is_whole and output.dtype == x.dtype and factor == 1 and self._bias is None:
            self.launch_fused(x, output)
            return
        result = x.new_empty(len(x), self.shape[1])
        self.launch_fused(x, result)
        # The addend is float32, so the result is widened before it is multiplied.
        torch.add(self._addend, result[:, :width], alpha=factor, out=output)

    def launch_fused(self, x: Tensor, result: Tensor) -> None:
        """exllamav2 ignores strides, so both tensors must be contiguous."""
        self._extension.gemm_half_q_half(x, self._handle, result, True)

    def through_cublas(self, x: Tensor, output: Tensor) -> None:
        """exllamav2's own call of cuBLAS sums in float16, and only serves more than 32 tokens."""
        self._extension.reconstruct(self._handle, self._dense)
        dense_gemm(x, self._dense[:, : output.shape[1]].T, output)
        if self._bias is not None:
            output += self._bias


def _import_extension() -> Any:
    """Without a prebuilt extension, the first import of the package spends minutes building it."""
    if importlib.util.find_spec(_PREBUILT_EXTENSION):
        return importlib.import_module(_PREBUILT_EXTENSION)
    return importlib.import_module("exllamav2.ext").ext_c
