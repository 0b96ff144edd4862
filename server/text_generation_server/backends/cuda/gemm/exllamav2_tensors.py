"""A packed matrix as the tensors of exllamav2's `make_q_matrix`.

exllamav2 has two kernels. The EXL2 one takes coded scales and descending bit widths. The GPTQ one
takes float16 scales and zero points, at 4 bits. Neither checks its limits, and beyond them each
reads the wrong memory.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.weights import (
    BLOCK_ROWS,
    CodedScales,
    Group,
    NestedScales,
    PackedWeight,
)
from text_generation_server.weights.bits import pack, pack_columns

COLUMN_MULTIPLE = 32
MAX_ROWS = 2**16 - 1
"""exllamav2 reads row numbers as unsigned 16-bit integers."""

_ABSENT = torch.empty(1, 1, device="meta")


class Tensors(NamedTuple):
    """The tensors that `make_q_matrix` takes, in order. A meta tensor stands for None."""

    q_weight: Tensor
    q_perm: Tensor = _ABSENT
    q_invperm: Tensor = _ABSENT
    q_scale: Tensor = _ABSENT
    q_scale_max: Tensor = _ABSENT
    q_groups: Tensor = _ABSENT
    q_group_map: Tensor = _ABSENT
    gptq_qzeros: Tensor = _ABSENT
    gptq_scales: Tensor = _ABSENT
    gptq_g_idx: Tensor = _ABSENT
    bias: Tensor = _ABSENT
    temp_dq: Tensor = _ABSENT


def refusal(matrix: PackedWeight) -> str | None:
    if matrix.stored_rows > MAX_ROWS:
        return f"it numbers rows in 16 bits, and there are {matrix.stored_rows}"
    if matrix.codebook is not None:
        return "it has no codebooks"
    if matrix.offsets is not None:
        return "it has no offsets"
    if isinstance(matrix.scales, NestedScales):
        return "it has no nested scales"
    if matrix.scales_per_group > 1:
        return f"it needs groups of at least {BLOCK_ROWS} rows"
    if isinstance(matrix.scales, CodedScales):
        return _coded_refusal(matrix)
    return _plain_refusal(matrix, matrix.scales)


def column_ranges(matrix: PackedWeight, max_weights: int) -> list[slice]:
    """Splits the columns into ranges that can each be one of exllamav2's matrices.

    Such a matrix has one largest scale for each group, so fused EXL2 projections come apart again.
    It is also reconstructed all at once, so with its padding it has at most `max_weights` weights.
    """
    edges = [0, matrix.out_features]
    if isinstance(matrix.scales, CodedScales):
        units = matrix.scales.units
        changes = (units[:, 1:] != units[:, :-1]).any(dim=0)
        edges[1:1] = (changes.nonzero().flatten() + 1).tolist()
    max_blocks = max_weights // (matrix.stored_rows * COLUMN_MULTIPLE)
    ranges = []
    for start, stop in pairwise(edges):
        # The ranges are about equal, since a narrow remainder would leave the GPU mostly idle.
        blocks = math.ceil((stop - start) / COLUMN_MULTIPLE)
        width = math.ceil(blocks / math.ceil(blocks / max_blocks)) * COLUMN_MULTIPLE
        ranges += [slice(first, min(first + width, stop)) for first in range(start, stop, width)]
    return ranges


def prepare(matrix: PackedWeight, device: torch.device) -> Tensors:
    """Copies of one of `column_ranges`: exllamav2 reorders the bits of `q_weight` in place."""
    padding = -matrix.out_features % COLUMN_MULTIPLE

    def padded(table: Tensor, value: int = 0) -> Tensor:
        return functional.pad(table.to(device), (0, padding), value=value)

    parts = {"q_weight": matrix.words}
    if padding:
        parts["q_weight"] = torch.cat([matrix.words, _neutral_columns(matrix.groups, padding)], 1)
    if matrix.permutation is not None:
        parts["q_perm"] = matrix.permutation.short()
        parts["q_invperm"] = matrix.permutation.argsort().short()
    if isinstance(matrix.scales, CodedScales):
        parts["q_scale"] = pack_columns(padded(matrix.scales.codes), 4)
        parts["q_scale_max"] = matrix.scales.units[:, 0]  # Its loader divides by 256, as ours has.
        parts["q_groups"], parts["q_group_map"] = _group_tables(matrix.groups)
    else:
        zeros = torch.full(matrix.scales.shape, 8) if matrix.zeros is None else matrix.zeros
        parts["gptq_qzeros"] = pack_columns(padded(zeros, 8) - 1, 4)
        parts["gptq_scales"] = padded(matrix.scales.float().half())
    layout = torch.contiguous_format
    return Tensors(
        **{name: part.to(device, copy=True, memory_format=layout) for name, part in parts.items()}
    )


def _coded_refusal(matrix: PackedWeight) -> str | None:
    if matrix.zeros is not None:
        return "it has no zero points beside coded scales"
    if any(first.bits < second.bits for first, second in pairwise(matrix.groups)):
        return "it needs the widest groups first"
    return None


def _plain_refusal(matrix: PackedWeight, scales: Tensor) -> str | None:
    if any(group.bits != 4 for group in matrix.groups):
        return "it takes uncoded scales only at 4 bits"
    if scales.dtype != torch.float16:
        return f"it would round {scales.dtype} scales to float16"
    # The kernel infers the group size, as the least power of two that covers the rows.
    assumed = 1 << (-(-matrix.stored_rows // len(matrix.groups)) - 1).bit_length()
    *whole, last = matrix.groups
    if any(group.rows != assumed for group in whole) or last.rows > assumed:
        return f"it would assume groups of {assumed} rows"
    if matrix.zeros is not None and not ((matrix.zeros >= 1) & (matrix.zeros <= 16)).all():
        return "it stores zero points less one, in 4 bits"
    return None


def _neutral_columns(groups: tuple[Group, ...], columns: int) -> Tensor:
    """Words that decode to zero."""
    widths = {group.bits for group in groups}
    block = {bits: pack(torch.full((BLOCK_ROWS, 1), 1 << (bits - 1)), bits) for bits in widths}
    return torch.cat([block[bits].repeat(rows // BLOCK_ROWS, columns) for rows, bits in groups])


def _group_tables(groups: tuple[Group, ...]) -> tuple[Tensor, Tensor]:
    """Each group's width and first packed row; each row's group and how many rows it has left."""
    first_words = [0, *accumulate(group.words for group in groups[:-1])]
    by_group = torch.tensor([[group.bits for group in groups], first_words])
    rows = torch.tensor([group.rows for group in groups])
    group_of_row = torch.repeat_interleave(rows)
    rows_left = rows.cumsum(dim=0)[group_of_row] - torch.arange(len(group_of_row))
    by_row = torch.stack([group_of_row, rows_left])
    return by_group.T.flatten().short(), by_row.T.flatten().short()
