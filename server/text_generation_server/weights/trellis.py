"""Trellis-coded weights, which are stored between two Hadamard transforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from text_generation_server.weights.base import DIFFERENT_ENCODINGS, Weight
from text_generation_server.weights.hadamard import HADAMARD_SIZE, hadamard
from text_generation_server.weights.trellis_codes import TILE, Codebook, decode, rates

BLOCK_TILES = HADAMARD_SIZE // TILE

_TILES_DECODED_AT_ONCE = 1024
"""Decoding makes several passes, which a CPU does in pieces of this size to hit its cache."""


@dataclass(frozen=True, eq=False)
class TrellisWeight:
    """With H the transform of each block of 128 values, and C the matrix that `inner` gives:

        y = (H(H(x[:, permutation] * input_scales) @ C) * output_scales)[:, columns]

    H mixes a block's values, so C cannot be cut inside a block. A part of the matrix keeps every
    block that it touches, with zero scales for the other inputs and `columns` for its own outputs.
    """

    trellis: Tensor
    """int16 [stored rows / 16, stored columns / 16, 16 * bits]: tiles, as in `trellis_codes.py`."""
    codebook: Codebook
    input_scales: Tensor
    """float16 [stored rows]. It is zero for padding, and for rows that are another shard's."""
    output_scales: Tensor
    """float16 [stored columns]."""
    permutation: Tensor | None
    """int64 [stored rows]: the input that each stored row reads, which is any valid one if its
    scale is zero. None means that the stored rows are exactly the inputs."""
    in_features: int
    columns: Tensor | None
    """int64 [outputs]: the stored column of each. None means exactly the stored columns."""

    encoding: ClassVar[str] = "trellis"
    row_alignment: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.trellis.dtype != torch.int16 or self.trellis.dim() != 3:
            raise ValueError("the trellis must be int16, with three axes")
        stored = (self.stored_rows, self.stored_columns)
        if any(size == 0 or size % HADAMARD_SIZE for size in stored):
            raise ValueError(f"the tiles must form whole blocks of {HADAMARD_SIZE}")
        if self.bits not in rates(self.codebook):
            raise ValueError(f"{self.codebook} has no rate of {self.bits:g} bits")
        for scales, size in zip((self.input_scales, self.output_scales), stored, strict=True):
            if scales.shape != (size,) or scales.dtype != torch.float16:
                raise ValueError("each stored row and column needs a float16 scale")
        inputs = self.in_features if self.permutation is None else len(self.permutation)
        if inputs != self.stored_rows:
            raise ValueError("each stored row needs an input")

    @property
    def bits(self) -> float:
        return self.trellis.shape[2] / TILE

    @property
    def stored_rows(self) -> int:
        return TILE * self.trellis.shape[0]

    @property
    def stored_columns(self) -> int:
        return TILE * self.trellis.shape[1]

    @property
    def out_features(self) -> int:
        return self.stored_columns if self.columns is None else len(self.columns)

    def inner(self, columns: slice = slice(None)) -> Tensor:
        """float16 [stored rows, some stored columns] of C. The bounds are multiples of 16."""
        start, stop, step = columns.indices(self.stored_columns)
        if start % TILE or stop % TILE or step != 1 or start >= stop:
            raise ValueError(f"columns {start} to {stop} are not whole tiles of this matrix")
        return self._decoded(self.trellis[:, start // TILE : stop // TILE])

    def dequantize(self) -> Tensor:
        """The codebook's values are float16, and all that follows is done in float32."""
        stored = self.trellis.new_empty((self.stored_rows, self.out_features), dtype=torch.float32)
        blocks = torch.split(self.trellis, BLOCK_TILES)
        for tiles, rows in zip(blocks, torch.split(stored, HADAMARD_SIZE), strict=True):
            block = hadamard(self._decoded(tiles)) * self.output_scales
            rows.copy_(hadamard(block if self.columns is None else block[:, self.columns], dim=0))
        stored *= self.input_scales[:, None]
        if self.permutation is None:
            return stored
        dense = stored.new_zeros(self.in_features, self.out_features)
        return dense.index_add_(0, self.permutation, stored)

    def select_columns(self, columns: slice | Tensor) -> TrellisWeight:
        stored = torch.arange(self.stored_columns) if self.columns is None else self.columns
        blocks, places = torch.unique(stored[columns] // HADAMARD_SIZE, return_inverse=True)
        kept = places * HADAMARD_SIZE + stored[columns] % HADAMARD_SIZE
        is_all = kept.equal(torch.arange(len(blocks) * HADAMARD_SIZE))
        return replace(
            self,
            trellis=_blocks_of(self.trellis, 1, BLOCK_TILES, blocks),
            output_scales=_blocks_of(self.output_scales, 0, HADAMARD_SIZE, blocks),
            columns=None if is_all else kept,
        )

    def select_inputs(self, start: int, stop: int) -> TrellisWeight:
        """The matrix over inputs `start` to `stop` alone.

        The products of slices that cover the inputs add up to the product of the whole.
        """
        inputs = torch.arange(self.in_features) if self.permutation is None else self.permutation
        is_own = (inputs >= start) & (inputs < stop)
        blocks = is_own.view(-1, HADAMARD_SIZE).any(1).nonzero()[:, 0]
        kept = _blocks_of((inputs - start).clamp(0, stop - start - 1), 0, HADAMARD_SIZE, blocks)
        return replace(
            self,
            trellis=_blocks_of(self.trellis, 0, BLOCK_TILES, blocks),
            input_scales=_blocks_of(self.input_scales.where(is_own, 0), 0, HADAMARD_SIZE, blocks),
            permutation=None if kept.equal(torch.arange(stop - start)) else kept,
            in_features=stop - start,
        )

    def with_permutation(self, permutation: Tensor, in_features: int) -> TrellisWeight:
        """`permutation` has an entry for each of this matrix's inputs, since rows may pad them."""
        inputs = permutation if self.permutation is None else permutation[self.permutation]
        return replace(self, permutation=inputs, in_features=in_features)

    def concat_refusal(self, other: Weight) -> str:
        if not isinstance(other, TrellisWeight):
            return DIFFERENT_ENCODINGS
        return "each scales and transforms its own input"

    def concat(self, others: Sequence[TrellisWeight]) -> TrellisWeight:
        if others:
            refusal = self.concat_refusal(others[0])
            raise ValueError(f"the weights cannot be concatenated: {refusal}")
        return self

    def _decoded(self, tiles: Tensor) -> Tensor:
        if not tiles.is_cpu:
            return decode(tiles, self.codebook)
        pieces = torch.split(tiles, max(1, _TILES_DECODED_AT_ONCE // tiles.shape[1]))
        return torch.cat([decode(piece, self.codebook) for piece in pieces])


def _blocks_of(tensor: Tensor, dim: int, size: int, blocks: Tensor) -> Tensor:
    """Some runs of `size` entries along `dim`, in rising order. It copies nothing to keep all."""
    if len(blocks) * size == tensor.shape[dim]:
        return tensor
    runs = torch.unflatten(tensor, dim, (-1, size))
    return runs.index_select(dim, blocks).flatten(dim, dim + 1)
