"""The matrices of many experts, stacked on the device so that one launch serves them all.

A stack has their weights end to end, and a table [parts, experts, fields] that says where each
expert's n-th part lies. An expert with fewer parts has zeros in the remaining entries.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_server.backends.cuda.gemm.format import Format
from text_generation_server.backends.cuda.gemm.layout import input_order
from text_generation_server.backends.cuda.gemm.stack import Stack, stack
from text_generation_server.backends.cuda.grouped_gemm.base import ExpertMatrix, GroupedWeights
from text_generation_server.backends.cuda.grouped_gemm.trellis_experts import (
    TrellisExperts,
    stack_trellis_experts,
)
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import DenseWeight, PackedWeight, TrellisWeight

_WIDEST_LOAD = 16


class DenseStack(NamedTuple):
    """A part is a matrix."""

    table: Tensor
    """Fields: first column, columns, and over `multiple` the first weight, first input, inputs."""
    widest: int
    weights: Tensor
    """Flat, with each matrix as [columns, inputs]."""
    multiple: int
    """The kernel multiplies by it again, which shows the compiler how wide its loads may be."""


class PackedStack(NamedTuple):
    """Matrices of one `Format`. A part is a tile of columns."""

    table: Tensor
    """Fields: those of a `Stack`'s table, then which of the expert's `orders` the tile reads."""
    orders: Tensor
    """int32 [orders, experts, rows]: each expert's distinct `input_order`s, padded with -1."""
    weights: Stack


AnyStack = DenseStack | PackedStack | TrellisExperts

_Owned = Sequence[tuple[int, ExpertMatrix]]
"""Matrices of one encoding, each with the index of its expert."""


def stack_weights(weights: GroupedWeights, target: Target) -> list[AnyStack]:
    stacks: list[AnyStack] = []
    owned = [(expert, matrix) for expert, own in enumerate(weights.experts) for matrix in own]
    for encoding, stacker in STACKERS.items():
        if alike := [(expert, it) for expert, it in owned if it.weight.encoding == encoding]:
            stacks += stacker(alike, len(weights.experts), target)
    return stacks


def _stack_dense(owned: _Owned, num_experts: int, target: Target) -> list[DenseStack]:
    bounds = [end for _, matrix in owned for end in (matrix.inputs.start, matrix.inputs.stop)]
    multiple = math.gcd(_WIDEST_LOAD, *bounds)
    tensors = [cast(DenseWeight, matrix.weight).weight for _, matrix in owned]
    weights = torch.empty(sum(map(torch.numel, tensors)), dtype=target.dtype, device=target.device)
    entries, start = [], 0
    for (expert, matrix), tensor in zip(owned, tensors, strict=True):
        places = [value // multiple for value in (start, matrix.first_input, tensor.shape[1])]
        entries.append((expert, torch.tensor([matrix.first_column, len(tensor), *places])))
        weights[start : (start := start + tensor.numel())] = tensor.flatten()
    table = _table(entries, num_experts).to(target.device)
    return [DenseStack(table, max(map(len, tensors)), weights, multiple)]


def _stack_packed(owned: _Owned, num_experts: int, target: Target) -> list[PackedStack]:
    alike: defaultdict[Format, list[tuple[int, ExpertMatrix]]] = defaultdict(list)
    for expert, matrix in owned:
        alike[Format.of(cast(PackedWeight, matrix.weight))].append((expert, matrix))
    return [_packed_stack(same, num_experts, target) for same in alike.values()]


STACKERS: dict[str, Callable[[_Owned, int, Target], Sequence[AnyStack]]] = {
    PackedWeight.encoding: _stack_packed,
    TrellisWeight.encoding: stack_trellis_experts,
    DenseWeight.encoding: _stack_dense,
}


def _packed_stack(owned: _Owned, num_experts: int, target: Target) -> PackedStack:
    matrices = [cast(PackedWeight, matrix.weight) for _, matrix in owned]
    weights, tables = stack(matrices, [matrix.first_column for _, matrix in owned], target)
    orders: defaultdict[int, list[Tensor]] = defaultdict(list)
    tiles = []
    for (expert, _), order, table in zip(owned, map(input_order, matrices), tables, strict=True):
        own = orders[expert]
        index = next((index for index, other in enumerate(own) if other.equal(order)), len(own))
        own[index : index + 1] = [order]
        tiles += [(expert, tile) for tile in functional.pad(table, (0, 1), value=index)]
    rows = max(len(order) for own in orders.values() for order in own)
    padded = [
        (expert, functional.pad(order, (0, rows - len(order)), value=-1))
        for expert, own in orders.items()
        for order in own
    ]
    table, all_orders = (_table(it, num_experts).to(target.device) for it in (tiles, padded))
    return PackedStack(table, all_orders, weights)


def _table(entries: Sequence[tuple[int, Tensor]], num_experts: int) -> Tensor:
    """[parts, experts, fields], from each part's expert and fields."""
    parts, like = max(Counter(expert for expert, _ in entries).values()), entries[0][1]
    table, filled = like.new_zeros(parts, num_experts, len(like)), [0] * num_experts
    for expert, fields in entries:
        table[filled[expert], expert] = fields
        filled[expert] += 1
    return table
