"""GPTQ, with YAQA's second side: what is not yet rounded compensates for each rounding error.

The loss of an error E is `trace(E.T @ H @ E @ F)`, for the inputs' Hessian H and the outputs'
Fisher matrix F. Rows are rounded in turn, and H says how the later ones make up for them. Within
a batch of rows the columns are rounded in a few chunks, and F says the same of the later chunks.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from text_generation_server.quantize.fisher import ColumnFactor
from text_generation_server.quantize.gemm import add_product
from text_generation_server.quantize.hessian import Factor
from text_generation_server.quantize.rounding import (
    Grid,
    GridType,
    Rounded,
    join_columns,
    split_rows,
)
from text_generation_server.weights import Group

_BATCH_ROWS = 128
"""GPTQ's lazy batch: the errors of up to this many rows update the later rows in one GEMM."""
_INNER_ROWS = 16
"""The same within a batch, where all candidates together would not stay in the cache."""

_Candidates = Callable[[Tensor, Tensor], Grid]
"""The grids to try for some rows and columns, given those and the columns' indices."""


def round_gptq(
    weight: Tensor,
    factor: Factor,
    columns: ColumnFactor,
    stored_order: Tensor,
    groups: Sequence[Group],
    grid_type: GridType,
) -> Rounded:
    """The groups are runs of `stored_order`, and each must also be a run of the factor's order."""
    pending, costs, propagation = weight[factor.order], factor.costs, factor.propagation
    turn_of_stored = factor.order.argsort()[stored_order]
    starts = [int(turns.min()) for turns in split_rows(turn_of_stored, groups)]
    values = torch.empty_like(pending, dtype=torch.uint8)
    grids: dict[int, Grid] = {}
    for first, group in sorted(zip(starts, groups, strict=True)):
        end = first + group.rows
        candidates = _candidates(grid_type, pending[first:end], group.bits, costs[first:end])
        for start in range(first, end, _BATCH_ROWS):
            batch = slice(start, stop := min(start + _BATCH_ROWS, end))
            rows, within = pending[batch], propagation[batch, batch]
            steps, grid = _round_batch(rows, within, costs[batch], columns, candidates)
            values[batch], grids[first] = steps + grid.zero, grid
            errors = torch.linalg.solve_triangular(
                within.T, rows - steps * grid.scale, upper=False, unitriangular=True
            )
            add_product(pending[stop:], propagation[batch, stop:].T, -errors)
    return Rounded(values[turn_of_stored], groups, [grids[start] for start in starts])


def _candidates(grid_type: GridType, rows: Tensor, bits: int, costs: Tensor) -> _Candidates:
    """A group of several batches needs its grid before the first, so it is chosen without GPTQ."""
    of_columns = partial(grid_type.candidates, bits=bits, peak=rows.abs().max())
    if len(rows) <= _BATCH_ROWS:
        return lambda chunk, _: of_columns(chunk)
    grids = of_columns(rows)
    best = grids.take(grids.losses(rows, costs).min(0).indices)
    return lambda _, indices: join_columns([best], indices[None])


def _round_batch(
    rows: Tensor, propagation: Tensor, costs: Tensor, columns: ColumnFactor, candidates: _Candidates
) -> tuple[Tensor, Grid]:
    """Returns `value - zero` for each weight, and the grid."""
    steps, grids = [], []

    def round_chunk(chunk: Tensor, indices: Tensor) -> Tensor:
        chunk_steps, grid = _round_best(chunk, propagation, costs, candidates(chunk, indices))
        steps.append(chunk_steps)
        grids.append(grid)
        return chunk_steps * grid.scale

    places = columns.sweep(rows, round_chunk)
    return torch.cat(steps, dim=1)[:, places], join_columns(grids, places)


@torch.inference_mode()  # This lowers the overhead of its many small operations.
def _round_best(
    rows: Tensor, propagation: Tensor, costs: Tensor, grids: Grid
) -> tuple[Tensor, Grid]:
    """Runs GPTQ on every candidate at once, and keeps for each column the one that lost least."""
    # In units of a step and from value 0, every grid is the same: [rows, candidates * outputs].
    errors = torch.addcdiv(grids.zero, rows[:, None], grids.scale).flatten(1)
    values, incoming, top = torch.empty_like(errors), propagation.T, (1 << grids.bits) - 1
    for start in range(0, len(rows), _INNER_ROWS):
        inner = slice(start, start + _INNER_ROWS)
        errors[inner].addmm_(incoming[inner, :start], errors[:start], alpha=-1)
        lines = zip(errors[inner], values[inner], incoming[inner], strict=True)
        for row, (error, value, weights) in enumerate(lines, start):
            error.addmv_(errors[start:row].T, weights[start:row], alpha=-1)
            error.sub_(torch.round(error, out=value).clamp_(0, top))
    losses = (costs @ errors.square_()).view_as(grids.scale) * grids.scale.square()
    best = losses.min(0).indices
    chosen = values.view(len(rows), *losses.shape).gather(1, best.expand(len(rows), 1, -1))[:, 0]
    grid = grids.take(best)
    return chosen - grid.zero, grid
