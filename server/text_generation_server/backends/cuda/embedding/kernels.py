"""The kernels read a table in the layout of the GEMM, so that a tied head needs no second copy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from text_generation_server.backends.cuda.embedding import embedding_jit
from text_generation_server.backends.cuda.gemm.format import Format
from text_generation_server.backends.cuda.gemm.layout import STEP_ROWS, padded_rows, to_device
from text_generation_server.backends.cuda.gemm.stack import stack
from text_generation_server.backends.cuda.gemm.torch_kernel import Columns
from text_generation_server.backends.cuda.gemm.triton_kernel import DEQUANTIZE_OPTIONS
from text_generation_server.backends.cuda.kernel import Kernel
from text_generation_server.weights import PackedWeight

LookUp = Callable[[Tensor], Tensor]
"""From ids to float32 [tokens, inputs]: each id's column, or zeros if the table has no such id."""


class EmbeddingKernel(Kernel[PackedWeight], ABC):
    def bind(self, table: PackedWeight) -> LookUp:
        self.target.embedding_tables[table] = to_device(table, self.target)
        return self._look_up(table)

    @abstractmethod
    def _look_up(self, table: PackedWeight) -> LookUp: ...


class TritonEmbedding(EmbeddingKernel):
    name = "triton"

    def refusal(self, table: PackedWeight) -> str | None:
        if table.permutation is not None or len(Format.of(table).widths) > 1:
            return "it needs rows of one width, in order"
        return None

    def _look_up(self, table: PackedWeight) -> LookUp:
        weights, [tiles] = stack([table], [0], self.target)
        width, steps = table.in_features, padded_rows(table) // STEP_ROWS
        arguments = (width, table.out_features, tiles.to(self.target.device), *weights.arguments())

        def look_up(ids: Tensor) -> Tensor:
            rows = ids.new_empty((len(ids), width), dtype=torch.float32)
            embedding_jit.look_up[len(ids), steps](ids, rows, *arguments, **DEQUANTIZE_OPTIONS)
            return rows

        return look_up


class TorchEmbedding(EmbeddingKernel):
    name = "torch"

    def _look_up(self, table: PackedWeight) -> LookUp:
        return partial(_look_up_in_torch, Columns(table, self.target), table.in_features)


def _look_up_in_torch(columns: Columns, width: int, ids: Tensor) -> Tensor:
    inside = ids.clamp(0, columns.matrix.out_features - 1)
    rows = columns(inside)
    if columns.order is not None:
        rows = rows.new_zeros(len(ids), width).index_add_(1, columns.order, rows)
    return rows.masked_fill((inside != ids)[:, None], 0)
