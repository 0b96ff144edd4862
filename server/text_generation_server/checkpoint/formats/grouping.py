"""Group-wise quantization, in which each input belongs to a group with a scale and a zero point."""

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.schemes import ALL_INPUTS as ALL_INPUTS
from text_generation_server.weights import BLOCK_ROWS, Group, PackedWeight
from text_generation_server.weights.bits import gather, pack


def input_order(group_of_input: Tensor) -> Tensor | None:
    """The permutation that sorts the inputs by group, or None if it would be the identity.

    Each group is padded to a multiple of `BLOCK_ROWS` by repeating its last input.
    """
    order = group_of_input.argsort(stable=True)
    sizes = torch.bincount(group_of_input)
    if (sizes % BLOCK_ROWS).any():
        sizes = sizes[sizes > 0]
        repeats = torch.ones_like(order)
        repeats[sizes.cumsum(0) - 1] += -sizes % BLOCK_ROWS
        return order.repeat_interleave(repeats)
    return None if torch.equal(order, torch.arange(len(order))) else order


def grouped_matrix(
    words: Tensor, bits: int, scales: Tensor, zeros: Tensor, group_of_input: Tensor
) -> PackedWeight:
    """Reorders the rows of `words` so that each group is a run of whole blocks."""
    in_features = len(group_of_input)
    sizes = torch.bincount(group_of_input, minlength=len(scales))
    if not sizes.all():
        scales, zeros, sizes = scales[sizes > 0], zeros[sizes > 0], sizes[sizes > 0]
    permutation = input_order(group_of_input)
    if (sizes % BLOCK_ROWS).any():
        by_group = torch.split(group_of_input.argsort(stable=True), sizes.tolist())
        words = _gather_padded(words, bits, zeros, by_group)
    elif permutation is not None:
        words = gather(words, bits, permutation)
    groups = padded_groups(group_of_input, bits)
    is_symmetric = bool((zeros == 1 << (bits - 1)).all())
    return PackedWeight(
        words, groups, scales, None if is_symmetric else zeros, permutation, in_features
    )


def padded_groups(group_of_input: Tensor, bits: int) -> tuple[Group, ...]:
    sizes = torch.bincount(group_of_input).tolist()
    return tuple(Group(size + -size % BLOCK_ROWS, bits) for size in sizes if size)


def _gather_padded(
    words: Tensor, bits: int, zeros: Tensor, inputs_by_group: tuple[Tensor, ...]
) -> Tensor:
    """Sorts the rows by group, and pads each group with its zero point, which dequantizes to 0."""
    # With the zero points packed ahead of the values, value g is the padding for group g.
    padding = torch.nn.functional.pad(zeros, (0, 0, 0, -len(zeros) % BLOCK_ROWS))
    sources = []
    for group, inputs in enumerate(inputs_by_group):
        missing = -len(inputs) % BLOCK_ROWS
        sources += [inputs + len(padding), torch.full((missing,), group)]
    extended = torch.cat([pack(padding, bits), words])
    return gather(extended, bits, torch.cat(sources))
