"""Quantizes a dense checkpoint's matrices as they are read.

A weight's code depends only on its own block, which lies within one output's inputs. So a shard
gets the same codes and scales for its slice as one that reads the whole matrix.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.rounding import ROUNDINGS
from text_generation_server.checkpoint.formats.row_range import RowRange
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.weights import BLOCK_ROWS, DenseWeight, PackedWeight
from text_generation_server.weights.bits import pack_rows

_VALUES_AT_ONCE = 1 << 17
"""Rounding makes many passes over float32 values, in pieces of this size that stay in the cache."""


class LoadQuantizer:
    def __init__(self, tensors: TensorFiles, method: str) -> None:
        self.method = method
        self._tensors, self._rounding = tensors, ROUNDINGS[method]
        self.includes_tables = self._rounding.includes_tables

    def matrix_bytes(self, in_features: int, out_features: int) -> int:
        """The size of a quantized matrix, with its scales."""
        scales = -(-in_features // self._block_size(in_features))
        scale_bytes = scales * self._rounding.scale_dtype.itemsize
        return out_features * (in_features * self._rounding.bits // 8 + scale_bytes)

    def matrix(
        self,
        module: str,
        in_features: int,
        region: WeightSlice,
        read: Callable[[WeightSlice], DenseWeight],
    ) -> PackedWeight:
        """`read` gives a part of the module's dense matrix."""
        size, bits = self._block_size(in_features), self._rounding.bits
        rows = RowRange(in_features, size, bits, region.rows)
        # A slice that cuts a block needs the rest of it too, for the block's scale.
        start = rows.inputs.start - rows.inputs.start % size
        stop = start + len(rows.first_inputs) * size
        dense = read(WeightSlice(range(start, min(stop, in_features)), region.columns)).weight
        own = slice(
            rows.input_bytes.start - start * bits // 8, rows.input_bytes.stop - start * bits // 8
        )
        if 8 % bits:  # Such codes straddle bytes, so they keep the padding of their last block.
            own = slice(own.start, (stop - start) * bits // 8)

        codes = torch.empty(len(dense), own.stop - own.start, dtype=torch.uint8)
        scales = torch.empty(len(rows.first_inputs), len(dense), dtype=self._rounding.scale_dtype)
        step = max(1, _VALUES_AT_ONCE // (stop - start))
        for first in range(0, len(dense), step):
            columns = slice(first, first + step)
            piece_codes, piece_scales = self._round(module, dense[columns], size)
            codes[columns], scales[:, columns] = piece_codes[:, own], piece_scales.T
        del dense  # Transposing the codes needs a second copy of them.
        return rows.matrix(codes, scales, codebook=self._rounding.codebook)

    def _round(self, module: str, dense: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """[columns, inputs] to the codes' bytes and [columns, blocks] scales."""
        values = torch.nn.functional.pad(dense.float(), (0, -dense.shape[1] % size))
        blocks = values.view(len(dense), -1, size)
        absmax = blocks.abs().amax(dim=2, keepdim=True)
        if not absmax.isfinite().all():
            raise self._tensors.invalid(f"{module}.weight", "holds values that are not finite")
        codes, scales = self._rounding.round(blocks, absmax)
        codes = codes.flatten(1)
        if self._rounding.bits == 4:
            pairs = codes.view(torch.int16)
            codes = (pairs | pairs >> 4).to(torch.uint8)
        elif self._rounding.bits != 8:
            codes = pack_rows(codes, self._rounding.bits).T.contiguous().view(torch.uint8)
        return codes, scales.flatten(1)

    def _block_size(self, in_features: int) -> int:
        return self._rounding.block_size or in_features + -in_features % BLOCK_ROWS
