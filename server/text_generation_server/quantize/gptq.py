"""GPTQ: rows are rounded in turn, and the remaining rows compensate for each rounding error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_server.quantize.hessian import Factor
from text_generation_server.quantize.rounding import Fit, Grid, Rounded, split_rows
from text_generation_server.weights import Group

_BATCH_ROWS = 128
"""GPTQ's lazy batch: the errors of up to this many rows update the later rows in one GEMM."""


def round_gptq(
    weight: Tensor, factor: Factor, stored_order: Tensor, groups: Sequence[Group], fit: Fit
) -> Rounded:
    """Rounds the rows in the factor's order. The groups are runs of `stored_order`.

    A group's grid is fitted as late as possible, when its weights have had most of their updates.
    """
    pending, costs = weight[factor.order], factor.costs
    propagation = factor.upper / factor.upper.diagonal()[:, None]
    turn_of_stored = factor.order.argsort()[stored_order]
    turns_by_group = split_rows(turn_of_stored, groups)
    group_of_turn = torch.empty_like(turn_of_stored)
    for index, turns in enumerate(turns_by_group):
        group_of_turn[turns] = index

    grids: dict[int, Grid] = {}
    values = torch.empty_like(pending, dtype=torch.uint8)
    start = 0
    for size in _batch_sizes(groups):
        batch = slice(start, start := start + size)
        members = group_of_turn[batch].tolist()
        for index in set(members) - grids.keys():
            turns = turns_by_group[index]
            grids[index] = fit(pending[turns], groups[index].bits, costs[turns])
        values[batch], errors = _round_batch(
            pending[batch], propagation[batch, batch], members, grids
        )
        pending[start:].addmm_(propagation[batch, start:].T, errors, alpha=-1)
    return Rounded(values[turn_of_stored], groups, [grids[index] for index in range(len(groups))])


def _batch_sizes(groups: Sequence[Group]) -> list[int]:
    return [
        min(_BATCH_ROWS, group.rows - start)
        for group in groups
        for start in range(0, group.rows, _BATCH_ROWS)
    ]


def _round_batch(
    rows: Tensor, propagation: Tensor, members: list[int], grids: dict[int, Grid]
) -> tuple[Tensor, Tensor]:
    """Returns the values, and the errors for later batches. `members` has each row's group."""
    ranges = {index: grids[index].step_range for index in set(members)}
    steps, errors = torch.empty_like(rows), rows.clone()
    incoming = propagation.T.contiguous()
    for row, (index, step, error) in enumerate(zip(members, steps, errors, strict=True)):
        scale = grids[index].scale
        error.addmv_(errors[:row].T, incoming[row, :row], alpha=-1)
        torch.div(error, scale, out=step).round_().clamp_(*ranges[index])
        error.addcmul_(step, scale, value=-1)
    return steps.add_(torch.stack([grids[index].zero for index in members])).byte(), errors
