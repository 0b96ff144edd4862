"""AWQ, as AutoAWQ writes it: 4 bits. With K inputs, N outputs and G groups:

         gemm                             gemv
qweight  int32 [K, N / 8], interleaved    int32 [N, K / 8]
qzeros   int32 [G, N / 8], interleaved    int32 [N, G / 8], padded
scales   fp16  [G, N]                     fp16  [N, G], padded
"""

import numpy as np
import torch
from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats.grouped_reader import (
    GroupedReader,
    StoredRegion,
    TensorSpecs,
)
from text_generation_server.checkpoint.formats.schemes import AWQ_BITS, Scheme, awq_schemes
from text_generation_server.checkpoint.tensors import FLOATS, INT32, TensorFiles
from text_generation_server.weights.bits import CHUNK_WORDS, unpack, unpack_columns, word_count

COLUMN_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
"""Which of its eight columns a gemm word holds, from the lowest nibble up."""

_NIBBLE_OF_COLUMN = [COLUMN_OF_NIBBLE.index(column) for column in range(8)]


class AwqReader(GroupedReader):
    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        super().__init__(tensors, awq_schemes(settings))
        layout = settings.text("format", settings.text("checkpoint_format", "gemm"))
        self._is_gemv = settings.text("version", layout).lower() == "gemv"

    def tensor_specs(self, scheme: Scheme, inputs: int, outputs: int | None) -> TensorSpecs:
        count = scheme.grouping.count(inputs)
        if self._is_gemv:  # Versions pad the groups differently, so `_read_gemv` checks those.
            return {
                "qweight": ((outputs, word_count(inputs, AWQ_BITS)), INT32),
                "qzeros": ((outputs, None), INT32),
                "scales": ((outputs, None), FLOATS),
            }
        width = outputs and word_count(outputs, AWQ_BITS)
        return {
            "qweight": ((inputs, width), INT32),
            "qzeros": ((count, width), INT32),
            "scales": ((count, outputs), FLOATS),
        }

    def read_region(self, region: StoredRegion) -> tuple[Tensor, Tensor, Tensor]:
        return self._read_gemv(region) if self._is_gemv else self._read_gemm(region)

    def _read_gemm(self, region: StoredRegion) -> tuple[Tensor, Tensor, Tensor]:
        tensors, name, (packed, kept) = self._tensors, region.module, region.output_words
        words = tensors.load(f"{name}.qweight", (region.inputs, packed))
        scales = tensors.load_finite(f"{name}.scales", (region.groups, region.part.columns))
        zeros = tensors.load(f"{name}.qzeros", (region.groups, packed))
        zeros = unpack_columns(zeros, AWQ_BITS).view(len(zeros), -1, 8)[:, :, _NIBBLE_OF_COLUMN]
        return _pack_along_inputs(words)[:, kept], scales, zeros.flatten(1)[:, kept]

    def _read_gemv(self, region: StoredRegion) -> tuple[Tensor, Tensor, Tensor]:
        tensors, name, columns = self._tensors, region.module, region.part.columns
        count = region.scheme.grouping.count(region.in_features)
        words = tensors.load(f"{name}.qweight", (columns, region.input_words))
        zeros = unpack(tensors.load(f"{name}.qzeros", [columns]).T, AWQ_BITS)
        if len(zeros) < count or len(zeros) >= count + 32:
            raise tensors.invalid(f"{name}.qzeros", f"does not hold {count} groups")
        tensors.check(f"{name}.scales", (region.out_features, len(zeros)), FLOATS)
        scales = tensors.load_finite(f"{name}.scales", (columns, region.groups))
        return words.T.contiguous(), scales.T.contiguous(), zeros[region.groups]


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
