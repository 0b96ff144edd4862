"""The last resort for trellis weights: plain torch decodes a few columns at a time, every time."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.backends.cuda.gemm.layout import CHUNK_VALUES, columns_of, tile_chunks
from text_generation_server.weights import TrellisWeight
from text_generation_server.weights.hadamard import HADAMARD_SIZE, hadamard


class TorchTrellisGemm(GemmKernel[TrellisWeight]):
    name = "torch"

    def bind(self, matrix: TrellisWeight, bias: Tensor | None) -> Gemm:
        tensors = {name: it for name, it in vars(matrix).items() if isinstance(it, Tensor)}
        moved: dict[str, Any] = {name: it.to(self.target.device) for name, it in tensors.items()}
        return partial(_gemm, replace(matrix, **moved), self.target.floats(bias))


def _gemm(matrix: TrellisWeight, bias: Tensor | None, x: Tensor, output: Tensor) -> None:
    """All of it is in float32, since the transforms can take a value out of float16's range."""
    if matrix.permutation is not None:
        x = x.index_select(1, matrix.permutation)
    x = hadamard(x.float() * matrix.input_scales)
    chunks = tile_chunks(matrix.stored_columns // HADAMARD_SIZE, matrix.stored_rows, CHUNK_VALUES)
    sums = torch.cat([x @ matrix.inner(columns_of(chunk)).float() for chunk in chunks], dim=1)
    y = hadamard(sums) * matrix.output_scales
    if matrix.columns is not None:
        y = y.index_select(1, matrix.columns)
    output.copy_(y if bias is None else y + bias)
