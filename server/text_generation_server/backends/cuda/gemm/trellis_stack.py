"""Trellis matrices on the device, at their stored size, in the order in which threads read them.

A program multiplies one *block* of 128 columns, in *steps* of 128 rows: 8 x 8 of the weight's
tiles. A quarter of a tile's ring, which is a *run*, holds 4 columns of its 16 rows, and is a whole
number of words at every rate. Each of the 128 threads takes one run in each of two tiles, one above
the other, so it has 32 rows of 4 columns, as in `layout.py`, and all its shifts are constants.

A step is stored as [words of a run, 8 tile columns, 4 runs, 4 pairs of tile rows, 2 tile rows], in
which the three middle axes count the threads.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.weights import TrellisWeight
from text_generation_server.weights.hadamard import HADAMARD_SIZE
from text_generation_server.weights.trellis import BLOCK_TILES
from text_generation_server.weights.trellis_codes import Codebook

RUNS = 4
THREADS = 128


class Field(IntEnum):
    """The fields of a part's entry in the table. An absent part has no blocks."""

    FIRST_BLOCK = 0
    BLOCKS = 1
    FIRST_SUM = 2
    """Where its blocks begin in a row of sums, which has those of one expert."""


class Member(NamedTuple):
    """One matrix of a stack. A plain GEMM's all belong to expert 0."""

    weight: TrellisWeight
    first_column: int
    expert: int = 0


class TrellisStack(NamedTuple):
    """Matrices with one `launch_key`. An expert's n-th matrix is its part n."""

    words: Tensor
    """int32 [blocks, steps, words of a run, THREADS, 2]: the matrices end to end."""
    codebook: Codebook
    table: Tensor
    """int32 [parts, experts, fields]."""
    sources: Tensor
    """int32 [parts, experts, stored rows]: the input that each row reads."""
    input_scales: Tensor
    """float16, shaped as `sources`."""
    destinations: Tensor
    """int32 [blocks, 128]: each stored column's place in the output, or -1 if it is dropped."""
    output_scales: Tensor
    """float16, shaped as `destinations`."""
    widest_part: int
    widest_expert: int
    """Both count blocks."""

    @property
    def parts(self) -> int:
        return len(self.table)

    @property
    def steps(self) -> int:
        return self.words.shape[1]

    @property
    def constants(self) -> dict[str, object]:
        """What a kernel that decodes the words is compiled for."""
        return {"WORDS": self.words.shape[2], "CODEBOOK": self.codebook}


def launch_key(matrix: TrellisWeight) -> Hashable:
    """Matrices with equal keys can be stacked, although each transforms its own input."""
    return matrix.bits, matrix.codebook, matrix.stored_rows


def stack_trellises(members: Sequence[Member], experts: int, device: torch.device) -> TrellisStack:
    like, parts = members[0].weight, max(Counter(it.expert for it in members).values())
    widths = [it.weight.stored_columns // HADAMARD_SIZE for it in members]
    shape = (sum(widths), like.stored_rows // HADAMARD_SIZE, int(2 * like.bits), THREADS, 2)
    words = torch.empty(shape, dtype=torch.int32, device=device)
    table = torch.zeros(parts, experts, len(Field), dtype=torch.int32)
    sources = torch.arange(like.stored_rows, dtype=torch.int32).repeat(parts, experts, 1)
    input_scales = torch.zeros_like(sources, dtype=torch.float16)

    first_block, parts_so_far, blocks_so_far = 0, [0] * experts, [0] * experts
    for (weight, _, expert), blocks in zip(members, widths, strict=True):
        place = parts_so_far[expert], expert
        table[place] = torch.tensor([first_block, blocks, blocks_so_far[expert]])
        input_scales[place] = weight.input_scales
        if weight.permutation is not None:
            sources[place] = weight.permutation
        words[first_block : first_block + blocks] = _in_thread_order(weight.trellis.to(device))
        first_block += blocks
        parts_so_far[expert] += 1
        blocks_so_far[expert] += blocks

    destinations = torch.cat(list(map(_destinations, members)))
    output_scales = torch.cat([it.weight.output_scales for it in members])
    return TrellisStack(
        words,
        like.codebook,
        table.to(device),
        sources.to(device),
        input_scales.to(device),
        destinations.view(-1, HADAMARD_SIZE).to(device),
        output_scales.view(-1, HADAMARD_SIZE).to(device),
        widest_part=max(widths),
        widest_expert=max(blocks_so_far),
    )


def _in_thread_order(trellis: Tensor) -> Tensor:
    steps, blocks = (size // BLOCK_TILES for size in trellis.shape[:2])
    words = trellis.contiguous().view(torch.int32)
    words = words.view(steps, BLOCK_TILES // 2, 2, blocks, BLOCK_TILES, RUNS, -1)
    return words.permute(3, 0, 6, 4, 5, 1, 2).flatten(3, 5)


def _destinations(member: Member) -> Tensor:
    weight, first_column, _ = member
    outputs = torch.arange(first_column, first_column + weight.out_features, dtype=torch.int32)
    if weight.columns is None:
        return outputs
    if len(torch.unique(weight.columns)) < weight.out_features:
        raise ValueError("a stored column can go to only one output")
    return outputs.new_full((weight.stored_columns,), -1).index_put_((weight.columns,), outputs)
