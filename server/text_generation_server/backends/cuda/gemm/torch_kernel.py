"""The last resort: plain torch dequantizes a few columns at a time, in every GEMM."""

from functools import partial

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import dense_gemm
from text_generation_server.backends.cuda.gemm.layout import (
    CHUNK_VALUES,
    STEP_BLOCKS,
    THREAD_COLUMNS,
    UNIT_COLUMNS,
    DeviceMatrix,
    Segment,
    columns_of,
    field_shifts,
    tile_chunks,
    to_device,
)
from text_generation_server.weights import CodedScales, PackedWeight


class TorchGemm(GemmKernel[PackedWeight]):
    name = "torch"

    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Gemm:
        device = self.target.device
        order = None if matrix.permutation is None else matrix.permutation.to(device)
        return partial(_gemm, to_device(matrix, device), order, self.target.floats(bias))


def _gemm(
    matrix: DeviceMatrix, order: Tensor | None, bias: Tensor | None, x: Tensor, output: Tensor
) -> None:
    if order is not None:
        x = x.index_select(1, order)
    rows = x.shape[1]
    for tiles in tile_chunks(len(matrix.words), rows, CHUNK_VALUES):
        part = output[:, columns_of(tiles)]
        dense_gemm(x, _dequantize(matrix, tiles)[: part.shape[1], :rows].to(x.dtype), part)
    if bias is not None:
        output += bias


def _dequantize(matrix: DeviceMatrix, tiles: slice) -> Tensor:
    """float32 [columns, rows], both padded."""
    parts = []
    lines = torch.split(matrix.words[tiles], [it.lines for it in matrix.segments], dim=1)
    for segment, words in zip(matrix.segments, lines, strict=True):
        implied_zero = 1 << (segment.bits - 1) if matrix.zeros is None else 0
        parts.append(_values(words, segment) - implied_zero)
    values = torch.cat(parts, dim=2).float()
    groups = torch.arange(values.shape[2], device=values.device) >> matrix.group_shift
    if matrix.zeros is not None:
        values -= matrix.zeros[tiles].index_select(1, groups).mT[..., None]
    values *= _scales(matrix, tiles).index_select(1, groups).mT[..., None]
    return values.flatten(2).flatten(0, 1)


def _values(words: Tensor, segment: Segment) -> Tensor:
    """int32 [tiles, columns, blocks, rows of a block]."""
    shape = (len(words), segment.steps, segment.bits, -1, STEP_BLOCKS, THREAD_COLUMNS)
    blocks = words.reshape(shape).permute(0, 3, 5, 1, 4, 2).flatten(3, 4).flatten(1, 2)
    planes = []
    for bits, lowest_bit in segment.planes:
        fields = blocks[..., lowest_bit : lowest_bit + bits, None] >> field_shifts(
            bits, words.device
        )
        planes.append((fields & (1 << bits) - 1).flatten(3) << lowest_bit)
    return sum(planes[1:], planes[0])


def _scales(matrix: DeviceMatrix, tiles: slice) -> Tensor:
    """[tiles, groups, columns]."""
    scales = matrix.scales[tiles]
    if matrix.units is None:
        return scales
    codes = torch.stack([scales & 15, scales >> 4], dim=3).view(*scales.shape[:2], -1, UNIT_COLUMNS)
    return CodedScales(codes, matrix.units[tiles, ..., None]).float().flatten(2)
