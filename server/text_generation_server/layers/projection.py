"""A matrix with its bias and its adapters' updates, and how a shard reads its part of one."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.base import LowRank
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.cut import ALL, Cut, Index
from text_generation_server.weights import Matrix


class Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None = None
    updates: tuple[LowRank, ...] = ()


class StoredProjection(NamedTuple):
    """A projection that is still on disk, so that a shard can read just its part."""

    checkpoint: Checkpoint
    module: str
    inputs: int
    outputs: int
    """Of the whole module."""
    updates: tuple[LowRank, ...] = ()
    columns: range | None = None
    """Its own outputs, if it shares the module with other projections."""

    def split(self, *widths: int) -> list[StoredProjection]:
        """The projections that the module holds side by side."""
        parts, stop = [], 0
        for width in widths:
            start, stop = stop, stop + width
            updates = self._updates_of(slice(start, stop))
            parts.append(self._replace(updates=updates, columns=range(start, stop)))
        return parts

    def input_order(self) -> Tensor | None:
        """The input that each stored row multiplies. None means in order."""
        return self.checkpoint.input_order(self.module, self.inputs)

    def read(self) -> Projection:
        return self.read_columns(ALL)

    def read_columns(self, columns: Index) -> Projection:
        stored = self._in_module(columns)
        matrix = self.checkpoint.matrix(self.module, self.inputs, self.outputs, Cut(None, stored))
        bias = self.checkpoint.bias(self.module, self.outputs)
        return Projection(matrix, None if bias is None else bias[stored], self._updates_of(columns))

    def read_rows(self, rows: range) -> Projection:
        """Some stored rows, over their own inputs. Only the first rows come with the bias."""
        matrix = self.checkpoint.matrix(self.module, self.inputs, self.outputs, Cut(rows))
        bias = self.checkpoint.bias(self.module, self.outputs)
        updates = tuple(
            each._replace(a=_in_stored_order(each.a, self.input_order())[rows.start : rows.stop])
            for each in self.updates
        )
        return Projection(matrix, bias if rows.start == 0 else None, updates)

    def _updates_of(self, columns: Index) -> tuple[LowRank, ...]:
        return tuple(update._replace(b=update.b[:, columns]) for update in self.updates)

    def _in_module(self, columns: Index) -> Index:
        if self.columns is None:
            return columns
        if isinstance(columns, Tensor):
            return columns + self.columns.start
        own = self.columns[columns]
        return slice(own.start, own.stop)


def _in_stored_order(a: Tensor, order: Tensor | None) -> Tensor:
    """A group's padding repeats an input, whose copies then share its row."""
    return a if order is None else a[order] / torch.bincount(order)[order, None]
