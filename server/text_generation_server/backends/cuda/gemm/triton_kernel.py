"""The GEMM of packed weights in Triton: fused for few tokens, and through cuBLAS for many."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm import gemm_jit
from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import DENSE_BYTES, dense_gemm
from text_generation_server.backends.cuda.gemm.layout import (
    COLUMN_MULTIPLE,
    DeviceMatrix,
    padded_columns,
    segments_of,
    to_device,
)
from text_generation_server.backends.cuda.gemm.tiles import (
    Tile,
    split_count,
    split_programs,
    tiles_for,
)
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import WIDTHS, PackedWeight
from text_generation_server.weights.bits import WORD_BITS

_DEQUANTIZE_COLUMNS = 64
PERMUTE_ROWS = 512


class _Scratch(NamedTuple):
    """This is allocated once, since graphs keep its addresses. GEMMs on one stream share it."""

    dense: Tensor
    partials: Tensor
    arrivals: Tensor
    counting: Tensor


class TritonGemm(GemmKernel[PackedWeight]):
    name = "triton"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._tiles = tiles_for(target.dtype)
        self._dense_values = DENSE_BYTES // target.dtype.itemsize
        self.warm_up_token_counts = [1, *(tile.max_tokens + 1 for tile in self._tiles)]

    def refusal(self, matrix: PackedWeight) -> str | None:
        if self.target.capability < (8, 0):
            return "it needs compute capability 8.0"
        segments = segments_of(matrix.groups)
        if len(segments) > len(WIDTHS):
            return f"the width changes {len(segments) - 1} times, and each change adds code"
        words = sum(segment.steps * segment.step_words for segment in segments)
        if words * padded_columns(matrix.out_features) >= 2**31:
            return "the matrix is too large for 32-bit offsets"
        if matrix.stored_rows * COLUMN_MULTIPLE > self._dense_values:
            return f"{matrix.stored_rows} rows do not fit the buffer for dequantized weights"
        return None

    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Gemm:
        weights = to_device(matrix, bias, self.target.device)
        return partial(self._gemm, weights, _matrix_arguments(weights, self._scratch.counting))

    @cached_property
    def _scratch(self) -> _Scratch:
        device = self.target.device
        programs = {tile: split_programs(tile, self.target.multiprocessors) for tile in self._tiles}
        partials = max(count * tile.tokens * tile.columns for tile, count in programs.items())
        return _Scratch(
            torch.empty(self._dense_values, dtype=self.target.dtype, device=device),
            torch.empty(partials, dtype=torch.float32, device=device),
            torch.zeros(max(programs.values()), dtype=torch.int32, device=device),
            torch.arange(WORD_BITS, dtype=torch.int32, device=device),
        )

    def _gemm(
        self, matrix: DeviceMatrix, arguments: tuple[object, ...], x: Tensor, output: Tensor
    ) -> None:
        tokens, scratch = len(x), self._scratch
        if not tokens:
            return
        x = _in_stored_order(x, matrix.permutation)
        tile = next((tile for tile in self._tiles if tokens <= tile.max_tokens), None)
        if tile is None:
            _through_cublas(matrix, arguments, scratch.dense, x, output)
            return
        gemm_jit.gemm[self._grid(matrix, tile, tokens)](
            x,
            tokens,
            output,
            output.stride(0),
            matrix.out_features,
            matrix.bias,
            scratch.partials,
            scratch.arrivals,
            matrix.steps,
            *arguments,
            MAX_SPLITS=tile.max_splits,
            **tile.launch_options(),
        )

    def _grid(self, matrix: DeviceMatrix, tile: Tile, tokens: int) -> tuple[int, int, int]:
        """Tokens come first, so that programs with the same weights run together and share L2."""
        down, across = -(-tokens // tile.tokens), -(-matrix.out_features // tile.columns)
        splits = split_count(tile, down * across, matrix.steps, self.target.multiprocessors)
        return down, across, splits


def _matrix_arguments(matrix: DeviceMatrix, counting: Tensor) -> tuple[object, ...]:
    rows, bits, group_rows = zip(*matrix.segments, strict=True)
    sizes = (matrix.columns, matrix.stored_rows)
    return *matrix.tensors, counting, *sizes, rows, bits, group_rows, matrix.scale_bits


def _in_stored_order(x: Tensor, permutation: Tensor | None) -> Tensor:
    """The result is also contiguous and aligned, which the kernel's wide loads are compiled for."""
    if x.stride(1) != 1:
        x = x.contiguous()
    if permutation is None:
        is_ready = x.is_contiguous() and x.data_ptr() % 16 == 0
        return x if is_ready else x.clone(memory_format=torch.contiguous_format)
    rows = len(permutation)
    permuted = x.new_empty(len(x), rows)
    grid = (len(x), -(-rows // PERMUTE_ROWS))
    gemm_jit.permute[grid](x, x.stride(0), permutation, permuted, rows, PERMUTE_ROWS)
    return permuted


def _through_cublas(
    matrix: DeviceMatrix, arguments: tuple[object, ...], dense: Tensor, x: Tensor, output: Tensor
) -> None:
    for columns in matrix.column_chunks(len(dense)):
        part = output[:, columns]
        width = part.shape[1]
        grid = (matrix.steps, -(-width // _DEQUANTIZE_COLUMNS))
        gemm_jit.dequantize[grid](dense, columns.start, *arguments, _DEQUANTIZE_COLUMNS)
        dense_gemm(x, dense[: width * matrix.stored_rows].view(width, -1), part)
    if matrix.bias is not None:
        output += matrix.bias
