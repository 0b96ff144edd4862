"""The GEMM of packed weights through exllamav2's extension, where that is installed."""

import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm import exllamav2_tensors
from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import DENSE_BYTES
from text_generation_server.backends.cuda.gemm.exllamav2_tensors import COLUMN_MULTIPLE, Tensors
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import PackedWeight

VERSION = "0.3.2"
"""The extension is not a public interface, so only the release that this code follows is used."""

_PREBUILT_EXTENSION = "exllamav2_ext"
_FUSED_TOKENS = 32
"""With more tokens, exllamav2 dequantizes for cuBLAS, in multiples of `_DENSE_ROWS` rows."""
_DENSE_ROWS = 128
_TUNED_TOKENS = (1, 2, 3, 4)
_TUNING_CALLS = 201
_HEADROOM = 16
"""exllamav2 sums in float16, so for a float32 output the inputs are divided by this first."""


class Exllamav2Gemm(GemmKernel[PackedWeight]):
    name = "exllamav2"
    warm_up_token_counts = (1, _FUSED_TOKENS + 1)

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._dense_values = DENSE_BYTES // torch.float16.itemsize
        self._tuned_shapes: set[tuple[int, int]] = set()

    def refusal(self, matrix: PackedWeight) -> str | None:
        if self._installation_problem is not None:
            return self._installation_problem
        if self.target.device.type != "cuda":
            return "it needs a GPU"
        if self.target.dtype != torch.float16:
            return "it computes only in float16"
        columns = matrix.out_features + -matrix.out_features % COLUMN_MULTIPLE
        if matrix.stored_rows > self._dense_values // columns // _DENSE_ROWS * _DENSE_ROWS:
            return "the matrix exceeds the buffer for dequantized weights, and it cannot split one"
        return exllamav2_tensors.refusal(matrix)

    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Gemm:
        tensors = exllamav2_tensors.prepare(matrix, bias, self.target.device)
        gemm = _Gemm(_import_extension(), tensors, self._dense)
        self._finish_tuning(gemm, matrix.in_features)
        return gemm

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
            return "its extension is not prebuilt, and there is no nvcc to build it"
        return None

    @cached_property
    def _dense(self) -> Tensor:
        return torch.empty(self._dense_values, dtype=torch.float16, device=self.target.device)

    def _finish_tuning(self, gemm: "_Gemm", inputs: int) -> None:
        """exllamav2 autotunes each shape by waiting for the GPU, which a graph does not allow."""
        if (inputs, gemm.columns) in self._tuned_shapes:
            return
        for tokens in _TUNED_TOKENS:
            x = self._dense.new_zeros(tokens, inputs)
            output = self._dense.new_empty(tokens, gemm.columns)
            for _ in range(_TUNING_CALLS):
                gemm(x, output)
        self._tuned_shapes.add((inputs, gemm.columns))


class _Gemm:
    def __init__(self, extension: Any, tensors: Tensors, dense: Tensor) -> None:
        self.columns = tensors.q_weight.shape[1]
        self._extension = extension
        self._borrowed = (tensors, dense)  # The handle has only their addresses.
        self._has_bias = not tensors.bias.is_meta
        self._zero = torch.zeros(1, device=dense.device)
        self._handle = extension.make_q_matrix(*tensors, dense, len(dense) // self.columns)
        weakref.finalize(self, extension.free_q_matrix, self._handle)

    def __call__(self, x: Tensor, output: Tensor) -> None:
        if not len(x):
            return
        is_whole = output.is_contiguous() and output.shape[1] == self.columns
        if output.dtype == x.dtype and is_whole and output.data_ptr() % 16 == 0:
            self._gemm(x, output)
            return
        result = x.new_empty(len(x), self.columns)
        wanted = result[:, : output.shape[1]]
        if output.dtype == x.dtype or self._has_bias:  # Its bias would not shrink with the inputs.
            self._gemm(x, result)
            output.copy_(wanted)
        else:
            self._gemm(x / _HEADROOM, result)
            torch.add(self._zero, wanted, alpha=_HEADROOM, out=output)  # In float32, unlike `mul`.

    def _gemm(self, x: Tensor, result: Tensor) -> None:
        """exllamav2 ignores strides, so both tensors must be contiguous."""
        self._extension.gemm_half_q_half(x.contiguous(), self._handle, result, False)


def _import_extension() -> Any:
    """Without a prebuilt extension, the first import of the package spends minutes building it."""
    if importlib.util.find_spec(_PREBUILT_EXTENSION):
        return importlib.import_module(_PREBUILT_EXTENSION)
    return importlib.import_module("exllamav2.ext").ext_c
