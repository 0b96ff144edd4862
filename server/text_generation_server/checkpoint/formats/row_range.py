"""Builds a `PackedWeight` from codes that are stored a column at a time, as in `nn.Linear`."""

import torch
from torch import Tensor

from text_generation_server.checkpoint.matrix_header import MatrixHeader
from text_generation_server.weights import BLOCK_ROWS, PackedWeight, RowSlice
from text_generation_server.weights.packed import uniform_groups
from text_generation_server.weights.scales import Scales


def padded_order(in_features: int) -> Tensor | None:
    """The `permutation` of a matrix whose last block is filled up by repeating its last input."""
    if padding := -in_features % BLOCK_ROWS:
        return torch.arange(in_features + padding).clamp(max=in_features - 1)
    return None


class RowRange:
    """Some stored rows of a matrix whose inputs are in order, or all if `rows` is None.

    `group_size` inputs share a scale. It is 16, a multiple of 32, or at least `in_features`.
    """

    def __init__(
        self, in_features: int, group_size: int, bits: int, rows: range | None = None
    ) -> None:
        stored_rows = in_features + -in_features % BLOCK_ROWS
        start, stop = (rows.start, rows.stop) if rows else (0, stored_rows)
        size = group_size if group_size < max(in_features, BLOCK_ROWS) else stored_rows
        self.inputs = slice(start, min(stop, in_features))
        """The inputs that these rows hold, without the padding."""
        self.first_inputs = torch.arange(start - start % size, stop, size).clamp(
            max=in_features - 1
        )
        """For each row of the result's scales, an input that has that scale."""
        self._bits, self._rows = bits, stop - start
        self._groups = RowSlice.of(uniform_groups(stored_rows, size, bits), start, stop).groups
        self._order = None if rows else padded_order(in_features)
        self._in_features = self._rows if rows else in_features

    @property
    def input_bytes(self) -> slice:
        """The bytes of a column's codes that hold `inputs`."""
        return slice(self.inputs.start * self._bits // 8, -(-self.inputs.stop * self._bits // 8))

    def matrix(
        self,
        codes: Tensor,
        scales: Scales,
        zeros: Tensor | None = None,
        codebook: Tensor | None = None,
    ) -> PackedWeight:
        """`codes` is uint8 [columns, `input_bytes`], with 4-bit codes low nibble first.

        Read as int32, such bytes are already the bit streams of `weights/bits.py`.
        """
        if missing := self._rows * self._bits // 8 - codes.shape[1]:
            padding = self._zero_bytes(zeros, codebook).expand(len(codes), missing)
            codes = torch.cat([codes, padding], dim=1)
        return self._packed(
            codes.contiguous().view(torch.int32).T.contiguous(), scales, zeros, codebook
        )

    def meta_table(self, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(len(self.first_inputs), columns, dtype=dtype, device="meta")

    def header(
        self,
        stored_bytes: int,
        scales: Scales,
        zeros: Tensor | None = None,
        codebook: Tensor | None = None,
    ) -> MatrixHeader:
        """`scales` and `zeros` are made of `meta_table`s."""
        words = torch.empty(self._rows * self._bits // 32, scales.shape[1], device="meta")
        return MatrixHeader(
            self._packed(words, scales, zeros, codebook), stored_bytes, [self._bits]
        )

    def _packed(
        self, words: Tensor, scales: Scales, zeros: Tensor | None, codebook: Tensor | None
    ) -> PackedWeight:
        return PackedWeight(
            words, self._groups, scales, zeros, self._order, self._in_features, codebook=codebook
        )

    def _zero_bytes(self, zeros: Tensor | None, codebook: Tensor | None) -> Tensor:
        """uint8, [columns, 1] or a scalar: the byte whose codes stand for 0 in the last group."""
        if zeros is not None:
            return zeros[-1, :, None]
        code = 1 << (self._bits - 1) if codebook is None else codebook.tolist().index(0)
        return torch.tensor(code if self._bits == 8 else code << 4 | code, dtype=torch.uint8)
