"""How much an error in each of a matrix's outputs matters to the model's predictions.

To second order, an error `e` in the output adds `e @ F @ e / 2` to the KL divergence. F is the
Fisher matrix: the expected `outer(g, g)`, for the gradient `g` of the log-probability of a token
that the model would draw. Only blocks along its diagonal are kept, so it stays small.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_BLOCK = 1024
_CHUNKS = 8
_WIDEST_CHUNK = 2048
"""Columns that are rounded at once, each with all its candidate grids. This bounds the memory."""
_SHRINKAGE = 0.2
"""Correlations are lowered by this share, since a few tokens' gradients dominate their estimate."""
_DAMPING = 0.25
"""This share of its mean is added to the diagonal, since other text excites other outputs."""


def block_size(outputs: int) -> int:
    return next(size for size in range(min(outputs, _LARGEST_BLOCK), 0, -1) if outputs % size == 0)


def damped(diagonal: Tensor) -> Tensor:
    return diagonal + _DAMPING * diagonal.mean()


class Fisher(NamedTuple):
    diagonal: Tensor
    """[outputs]"""
    correlations: Tensor | None = None
    """float16 [blocks, size, size]: the diagonal blocks, divided by the roots of `diagonal`."""

    @classmethod
    def of(cls, blocks: Tensor) -> Fisher:
        diagonal = damped(blocks.diagonal(dim1=1, dim2=2))
        roots = diagonal.sqrt()
        correlations = (blocks / roots[:, :, None] / roots[:, None]).nan_to_num(0, 0, 0)
        return cls(diagonal.flatten(), correlations.half())

    def divided(self, divisors: Tensor) -> Fisher:
        """For the same matrix after its columns are divided by `divisors`."""
        return self._replace(diagonal=self.diagonal * divisors.square())


class ColumnFactor(NamedTuple):
    """The order in which columns are rounded, and how later ones make up for the earlier."""

    order: Tensor
    """[blocks, size]: each block's columns, from the most important to the least."""
    propagation: Tensor | None
    """[blocks, size, size]: the share of each column's error that a later chunk's column takes."""
    costs: Tensor
    """[outputs]: the loss for a squared error of 1 in each column, after that compensation."""

    @classmethod
    def of(cls, weight: Tensor, fisher: Fisher | None) -> ColumnFactor:
        indices = torch.arange(weight.shape[1], device=weight.device)
        if fisher is None or fisher.correlations is None:
            return cls(
                indices[None], None, fisher.diagonal if fisher else torch.ones_like(weight[0])
            )
        count, size, _ = fisher.correlations.shape
        importance = fisher.diagonal * weight.square().sum(0)
        local = importance.view(count, size).argsort(descending=True, stable=True)
        blocks = torch.stack(
            [each[at][:, at] for each, at in zip(fisher.correlations, local, strict=True)]
        )
        blocks = blocks.float() * (1 - _SHRINKAGE)
        blocks.diagonal(dim1=1, dim2=2).fill_(1)
        upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(blocks))).mT
        remaining = torch.empty_like(upper[:, 0])
        for chunk in _chunks(size):
            inverse = upper[:, chunk, chunk].inverse()
            upper[:, chunk], remaining[:, chunk] = (
                inverse @ upper[:, chunk],
                inverse.square().sum(2),
            )
        order = indices.view(count, size).gather(1, local)
        roots = (fisher.diagonal + 1e-30).sqrt()[order]
        costs = fisher.diagonal * remaining.flatten()[order.flatten().argsort()]
        return cls(order, upper * roots[:, :, None] / roots[:, None], costs)

    def sweep(self, rows: Tensor, round_chunk: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Has all columns rounded, some at a time, and returns each one's place in that sequence.

        `round_chunk` gets the columns as compensated so far, and their indices. It returns them
        rounded.
        """
        pending, turns = rows[:, self.order], []
        size = self.order.shape[1]
        for chunk in [slice(0, size)] if self.propagation is None else _chunks(size):
            targets = pending[:, :, chunk].flatten(1)
            turns.append(indices := self.order[:, chunk].flatten())
            pieces = torch.split(targets, _WIDEST_CHUNK, dim=1), torch.split(indices, _WIDEST_CHUNK)
            errors = targets - torch.cat(list(map(round_chunk, *pieces)), dim=1)
            if self.propagation is not None:
                by_block = errors.view(len(rows), len(self.order), -1).transpose(0, 1)
                update = by_block @ self.propagation[:, chunk, chunk.stop :]
                pending[:, :, chunk.stop :] -= update.transpose(0, 1)
        return torch.cat(turns).argsort()


def _chunks(size: int) -> list[slice]:
    width = -(-size // _CHUNKS)
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]
