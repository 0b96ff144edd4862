"""The last resort: plain torch dequantizes a few columns at a time, in every GEMM."""

from functools import partial

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import dense_gemm
from text_generation_server.backends.cuda.gemm.layout import (
    CHUNK_VALUES,
    STEP_ROWS,
    UNIT_COLUMNS,
    DeviceMatrix,
    Segment,
    field_shifts,
    to_device,
)
from text_generation_server.weights import CodedScales, PackedWeight


class TorchGemm(GemmKernel[PackedWeight]):
    name = "torch"

    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Gemm:
        return partial(_gemm, to_device(matrix, bias, self.target.device))


def _gemm(matrix: DeviceMatrix, x: Tensor, output: Tensor) -> None:
    if matrix.permutation is not None:
        x = x.index_select(1, matrix.permutation)
    for columns in matrix.column_chunks(CHUNK_VALUES):
        part = output[:, columns]
        dense_gemm(x, _dequantize(matrix, columns)[: part.shape[1]].to(x.dtype), part)
    if matrix.bias is not None:
        output += matrix.bias


def _dequantize(matrix: DeviceMatrix, columns: slice) -> Tensor:
    """float32 [columns, stored rows]."""
    scales = _scales(matrix, columns)
    parts, word, group = [], 0, 0
    for segment in matrix.segments:
        words = slice(word, word := word + segment.steps * segment.step_words * matrix.columns)
        groups = slice(group, group := group + segment.steps * STEP_ROWS // segment.group_rows)
        values = _values(matrix.words[words], segment, columns)
        values = torch.unflatten(values, 1, (-1, segment.group_rows)).float()
        if matrix.zeros is None:
            values -= 1 << (segment.bits - 1)
        else:
            values -= matrix.zeros[groups, columns].T[:, :, None]
        values *= scales[groups].T[:, :, None]
        parts.append(values.flatten(1)[:, : segment.rows])
    return torch.cat(parts, dim=1)


def _values(words: Tensor, segment: Segment, columns: slice) -> Tensor:
    """int32 [columns, padded rows]."""
    steps = words.view(segment.steps, segment.bits, -1, 4)[:, :, columns].permute(2, 0, 1, 3)
    planes = []
    for bits, lowest_bit in segment.planes:
        plane = steps[:, :, lowest_bit : lowest_bit + bits].flatten(2)
        fields = plane[:, :, None, :, None] >> field_shifts(bits, words.device)
        planes.append((fields & (1 << bits) - 1).flatten(1) << lowest_bit)
    return sum(planes[1:], planes[0])


def _scales(matrix: DeviceMatrix, columns: slice) -> Tensor:
    if matrix.units is None:
        return matrix.scales[:, columns]
    pairs = matrix.scales[:, columns.start // 2 : columns.stop // 2]
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).view(len(pairs), -1, UNIT_COLUMNS)
    units = matrix.units[:, columns.start // UNIT_COLUMNS : columns.stop // UNIT_COLUMNS, None]
    return CodedScales(codes, units).float().flatten(1)
