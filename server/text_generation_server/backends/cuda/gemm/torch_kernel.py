"""The last resort: plain torch dequantizes a few columns at a time, in every GEMM."""

from functools import partial

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.base import Gemm, GemmKernel
from text_generation_server.backends.cuda.gemm.cublas import dense_gemm
from text_generation_server.backends.cuda.gemm.format import UNIT_COLUMNS
from text_generation_server.backends.cuda.gemm.layout import (
    CHUNK_VALUES,
    STEP_BLOCKS,
    THREAD_COLUMNS,
    TILE_COLUMNS,
    DeviceMatrix,
    columns_of,
    field_shifts,
    tile_chunks,
    to_device,
)
from text_generation_server.backends.cuda.gemm.tables import widened
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import CodedScales, PackedWeight


class TorchGemm(GemmKernel[PackedWeight]):
    name = "torch"

    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Gemm:
        return partial(_gemm, Columns(matrix, self.target), self.target.floats(bias))


class Columns:
    """Dequantizes any columns of a matrix on the device, without waiting for it."""

    def __init__(self, matrix: PackedWeight, target: Target) -> None:
        self.matrix, self._rows = to_device(matrix, target), matrix.stored_rows
        self.order = None if matrix.permutation is None else matrix.permutation.to(target.device)
        codebook, gain = matrix.codebook, self.matrix.format.decoder.gain
        self._codebook = None if codebook is None else target.floats(codebook * gain)

    def __call__(self, columns: Tensor) -> Tensor:
        """float32 [columns, stored rows]."""
        matrix, tile, column = self.matrix, columns // TILE_COLUMNS, columns % TILE_COLUMNS
        form, (_, _, zeros, factors) = matrix.format, matrix.tables
        codes = _codes(matrix, tile, column)
        blocks = torch.arange(codes.shape[1], device=codes.device)
        weights = codes.float() if self._codebook is None else self._codebook[codes]
        if zeros is not None:
            weights -= zeros[tile, :, :, column].index_select(1, blocks >> matrix.group_shift)
        terms = _scales_and_offsets(matrix, tile, column, blocks)[..., None]
        if factors is not None:
            terms = terms * factors[tile, :, :, column, None, None]
        weights = torch.unflatten(weights, 2, (form.scales_per_block, -1)) * terms[:, :, 0]
        if form.has_offsets:
            weights += terms[:, :, 1]
        return weights.flatten(1)[:, : self._rows]


def _gemm(weights: Columns, bias: Tensor | None, x: Tensor, output: Tensor) -> None:
    if weights.order is not None:
        x = x.index_select(1, weights.order)
    columns = torch.arange(output.shape[1], device=x.device)
    for tiles in tile_chunks(len(weights.matrix.words), x.shape[1], CHUNK_VALUES):
        own = columns_of(tiles)
        dense_gemm(x, weights(columns[own]).to(x.dtype), output[:, own])
    if bias is not None:
        output += bias


def _codes(matrix: DeviceMatrix, tile: Tensor, column: Tensor) -> Tensor:
    """int32 [columns, blocks, rows of a block], less their zero point where that is implied."""
    form, parts = matrix.format, []
    implies_zero = form.decoder.method == "integer" and not (form.has_zeros or form.has_offsets)
    words = torch.unflatten(matrix.words, 2, (-1, STEP_BLOCKS, THREAD_COLUMNS))
    words = words[tile, :, column // THREAD_COLUMNS, :, column % THREAD_COLUMNS]
    lines = torch.split(words, [segment.lines for segment in matrix.segments], dim=1)
    for segment, own in zip(matrix.segments, lines, strict=True):
        blocks = torch.unflatten(own, 1, (segment.steps, segment.bits)).mT.flatten(1, 2)
        planes = []
        for bits, lowest_bit in segment.planes:
            shifts = field_shifts(bits, form, words.device)
            fields = blocks[..., lowest_bit : lowest_bit + bits, None] >> shifts
            planes.append((fields & (1 << bits) - 1).flatten(2) << lowest_bit)
        parts.append(sum(planes[1:], planes[0]) - (implies_zero << (segment.bits - 1)))
    return torch.cat(parts, dim=1)


def _scales_and_offsets(
    matrix: DeviceMatrix, tile: Tensor, column: Tensor, blocks: Tensor
) -> Tensor:
    """float32 [columns, blocks, 2 with offsets and otherwise 1, scales of a block]."""
    form, (scales, units, _, _) = matrix.format, matrix.tables
    if scales is None or form.scales is None:
        return torch.ones(1, 1, 1, 1, device=tile.device)
    if form.scales == "coded" and units is not None:
        codes = scales[tile, :, :, column // 2] >> (column % 2 * 4)[:, None, None] & 15
        terms = CodedScales(codes, units[tile, :, :, column // UNIT_COLUMNS]).float()
    else:
        terms = widened(scales[tile, :, :, column], form.scales)
    terms = terms.index_select(1, blocks >> matrix.group_shift)
    terms = torch.unflatten(terms, 2, (-1, form.scales_per_block))
    if form.units is None or units is None:
        return terms
    return terms * units[tile, :, :, column, None].index_select(1, blocks >> matrix.unit_shift)
