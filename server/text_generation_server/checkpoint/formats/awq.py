"""AWQ, as AutoAWQ writes it: 4 bits. With K inputs, N outputs and G groups:

         gemm                             gemv
qweight  int32 [K, N / 8], interleaved    int32 [N, K / 8]
qzeros   int32 [G, N / 8], interleaved    int32 [N, G / 8], padded
scales   fp16  [G, N]                     fp16  [N, G], padded
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from text_generation_server.bits import CHUNK_WORDS, unpack, unpack_columns, word_count
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.cut import Cut
from text_generation_server.checkpoint.formats.grouping import Grouping, input_order, read_grouped
from text_generation_server.checkpoint.tensors import FLOATS, INT32, TensorFiles
from text_generation_server.matrix import PackedMatrix

AWQ_BITS = 4
COLUMN_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
"""Which of its eight columns a gemm word holds, from the lowest nibble up."""

_NIBBLE_OF_COLUMN = [COLUMN_OF_NIBBLE.index(column) for column in range(8)]


class AwqReader:
    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        self._tensors = tensors
        early = "w_bit" in settings
        bits_key, size_key = ("w_bit", "q_group_size") if early else ("bits", "group_size")
        if settings.integer(bits_key) != AWQ_BITS:
            raise settings.invalid(bits_key, str(AWQ_BITS))
        self._grouping = Grouping.read(settings, size_key)
        self._is_gemv = settings.text("version", settings.text("format", "gemm")).lower() == "gemv"

    def matrix(self, module: str, in_features: int, out_features: int, cut: Cut) -> PackedMatrix:
        layout = self._read_gemv if self._is_gemv else self._read_gemm
        read = partial(layout, module, (in_features, out_features), cut)
        return read_grouped(read, AWQ_BITS, self._grouping.in_order(in_features), cut.rows)

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        return input_order(self._grouping.in_order(in_features))

    def _read_gemm(
        self, module: str, shape: tuple[int, int], cut: Cut, rows: slice, groups: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors, (inputs, outputs) = self._tensors, shape
        count, width = self._grouping.count(inputs), word_count(outputs, AWQ_BITS)
        columns, kept = cut.packed_columns(outputs, AWQ_BITS)
        words = tensors.read(f"{module}.qweight", (inputs, width), INT32, (rows, columns))
        part = (groups, cut.columns)
        scales = tensors.read_scales(f"{module}.scales", (count, outputs), FLOATS, part)
        zeros = tensors.read(f"{module}.qzeros", (count, width), INT32, (groups, columns))
        zeros = unpack_columns(zeros, AWQ_BITS).view(len(zeros), -1, 8)[:, :, _NIBBLE_OF_COLUMN]
        return _pack_along_inputs(words)[:, kept], scales, zeros.flatten(1)[:, kept]

    def _read_gemv(
        self, module: str, shape: tuple[int, int], cut: Cut, rows: slice, groups: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors, (inputs, outputs), columns = self._tensors, shape, cut.columns
        count, width = self._grouping.count(inputs), word_count(inputs, AWQ_BITS)
        part = (columns, slice(word_count(rows.start, AWQ_BITS), word_count(rows.stop, AWQ_BITS)))
        words = tensors.read(f"{module}.qweight", (outputs, width), INT32, part)
        zeros = tensors.read(f"{module}.qzeros", (outputs, None), INT32, [columns])
        zeros = unpack(zeros.T, AWQ_BITS)
        if len(zeros) < count or len(zeros) >= count + 32:
            raise tensors.invalid(f"{module}.qzeros", f"does not hold {count} groups")
        part = (columns, groups)
        scales = tensors.read_scales(f"{module}.scales", (outputs, len(zeros)), FLOATS, part)
        return words.T.contiguous(), scales.T.contiguous(), zeros[groups]


def _pack_along_inputs(gemm_words: Tensor) -> Tensor:
    """Interleaved [K, N / 8] to [K / 8, N], without unpacking.

    The words of eight consecutive inputs form a square of nibbles. Three rounds of swaps, of
    halves, bytes and nibbles, transpose it.
    """
    if missing := -len(gemm_words) % 8:
        gemm_words = torch.nn.functional.pad(gemm_words, (0, 0, 0, missing))
    width = gemm_words.shape[1]
    squares = gemm_words.numpy().view(np.uint32).reshape(-1, 8, width)
    result = np.empty((len(squares), width, 8), np.uint32)
    step = max(1, CHUNK_WORDS // width)
    for start in range(0, len(squares), step):
        # Contiguous planes, one for each of the eight inputs, keep every pass below vectorized.
        planes = squares[start : start + step].transpose(1, 0, 2).copy()
        for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            for index in (index for index in range(8) if not index & distance):
                low, high = planes[index], planes[index + distance]
                difference = low >> (4 * distance)
                difference ^= high
                difference &= mask
                high ^= difference
                difference <<= 4 * distance
                low ^= difference
        for plane, column in zip(planes, COLUMN_OF_NIBBLE, strict=True):
            result[start : start + step, :, column] = plane
    return torch.from_numpy(result.view(np.int32)).flatten(1)
