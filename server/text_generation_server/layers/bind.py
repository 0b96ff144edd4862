"""Reads one shard's part of each weight, and hands it to a backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.base import Backend
from text_generation_server.backends.specs import LinearWeights, LoraWeights
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.checkpoint.slicing import ALL, Index, WeightSlice
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.partition import partition_features
from text_generation_server.layers.base import Forward, Step
from text_generation_server.layers.embedding import Embedding
from text_generation_server.layers.linear import Linear
from text_generation_server.weights import Weight
from text_generation_server.weights.base import concat_refusal

Columns = Index | list[int]


class Projection(NamedTuple):
    """A linear layer's weights, or a slice of them, before a backend has them."""

    weight: Weight
    bias: Tensor | None = None
    loras: tuple[LoraWeights, ...] = ()


@dataclass(frozen=True)
class Loader:
    """What a layer is bound to. Each subtree could be given one with another backend."""

    checkpoint: Checkpoint
    backend: Backend
    adapters: Sequence[Adapter] = ()
    fused_qkv: list[bool] = field(default_factory=list)
    """For the log: whether each attention layer's Q, K and V became one matrix."""

    @property
    def shard(self) -> DistributedInfo:
        return self.backend.group.info

    def permutation(self, linear: Linear) -> Tensor | None:
        """The `permutation` of the layer's weight, without reading its values."""
        return self.checkpoint.input_order(linear.name, linear.in_features)

    def read_columns(self, linear: Linear, columns: Columns = ALL) -> Projection:
        """Some of the outputs, as in a column-parallel layer."""
        own = as_index(columns)
        module, place = linear.stored_in(self.checkpoint)
        stored = _within(place, own)
        weight, bias = self._read(module, WeightSlice(columns=stored))
        loras = tuple(lora._replace(b=lora.b[:, own]) for lora in self.loras(linear))
        return Projection(weight, None if bias is None else bias[stored], loras)

    def read_rows(self, linear: Linear, rows: range) -> Projection:
        """Some stored rows, over their own inputs. Only the first rows come with the bias."""
        weight, bias = self._read(linear, WeightSlice(rows))
        loras = tuple(
            lora._replace(a=_in_stored_order(lora.a, self.permutation(linear))[_slice(rows)])
            for lora in self.loras(linear)
        )
        return Projection(weight, bias if rows.start == 0 else None, loras)

    def loras(self, linear: Linear) -> Iterator[LoraWeights]:
        """An adapter names a merged module even where the checkpoint stores its parts apart."""
        module = linear
        columns: Columns = ALL
        if linear.merged:
            module, columns = linear.merged.whole, _slice(linear.merged.columns)
            if linear.merged.lora_order:
                columns = list(linear.merged.lora_order[columns])
        for lora_id, adapter in enumerate(self.adapters, start=1):
            if factors := adapter.factors(module.name, module.in_features, module.out_features):
                yield LoraWeights(lora_id, 0, factors[0], factors[1][:, columns])

    def read_dense(self, linear: Linear, columns: Index) -> Tensor:
        """Some outputs as float32 [inputs, outputs]. A bias stays unread, and so is refused."""
        return self.checkpoint.matrix(
            linear.name, linear.in_features, linear.out_features, WeightSlice(columns=columns)
        ).dequantize()

    def partition(self, features: int) -> list[range]:
        """Each shard's rows or columns of a matrix that may be divided anywhere."""
        return partition_features(features, self.shard.world_size, self.checkpoint.padding)

    def vocabulary(self, size: int) -> list[range]:
        """The token ids of each shard."""
        return self.partition(size)

    def read_table(self, embedding: Embedding) -> Weight:
        own = WeightSlice(columns=_slice(self.vocabulary(embedding.count)[self.shard.rank]))
        table = self.checkpoint.table(embedding.name, embedding.width, embedding.count, own)
        return self.backend.runnable(table)

    def read_head(self, head: Linear, tied: Weight | None) -> Projection:
        checkpoint, own = self.checkpoint, self.vocabulary(head.out_features)[self.shard.rank]
        region = WeightSlice(columns=_slice(own))
        weight = tied or checkpoint.head(head.name, head.in_features, head.out_features, region)
        if checkpoint.is_quantized:
            weight = self.backend.compact_head(weight)
        bias = checkpoint.bias(head.name, head.out_features)
        return Projection(weight, None if bias is None else bias[region.columns])

    def can_fuse(self, projections: Sequence[Projection]) -> bool:
        weights = [projection.weight for projection in projections]
        return len(weights) == 1 or (self.backend.fuses_matrices and not concat_refusal(weights))

    def weights(self, *projections: Projection) -> LinearWeights:
        """The projections side by side, as one matrix if they can be concatenated."""
        first, *others = matrices = [projection.weight for projection in projections]
        if others and self.can_fuse(projections):
            matrices = [first.concat(others)]
        return LinearWeights(list(map(self.backend.runnable, matrices)), _joined_bias(projections))

    def linear(self, *projections: Projection) -> Forward:
        """The projections' outputs side by side, the same whether or not they were fused."""
        linear = self.backend.linear(self.weights(*projections))
        starts = accumulate((each.weight.out_features for each in projections), initial=0)
        loras = [
            lora._replace(first_column=start)
            for projection, start in zip(projections, starts, strict=False)
            for lora in projection.loras
        ]
        add_loras = self.backend.lora(loras) if loras else None

        def forward(x: Tensor, step: Step) -> Tensor:
            y = linear(x)
            return add_loras(x, y, step.lora_ids) if add_loras and step.lora_ids is not None else y

        return forward

    def column_parallel(self, linear: Linear, columns: Columns) -> Forward:
        """Some outputs of one layer. The quantizer sees the matrices within a mix through this."""
        return self.linear(self.read_columns(linear, columns))

    def row_parallel(self, linear: Linear, widths: Sequence[int]) -> Forward:
        """From this shard's run of the inputs to its term of the output.

        `widths` has the length of each shard's run.
        """
        shard = self.shard
        if shard.world_size == 1:
            return self.linear(self.read_columns(linear))
        order, alignment = self.permutation(linear), self.checkpoint.row_alignment(linear.name)
        if order is None and not any(width % alignment for width in widths):
            start = sum(widths[: shard.rank])
            return self.linear(self.read_rows(linear, range(start, start + widths[shard.rank])))

        # The stored rows cannot be sliced where the runs end, so each shard gathers all inputs.
        order = torch.arange(linear.in_features) if order is None else order
        rows = self.partition(len(order))[shard.rank]
        weight, bias, loras = self.read_rows(linear, rows)
        inputs = order[_slice(rows)]

        def over_all_inputs(lora: LoraWeights) -> LoraWeights:
            zeros = lora.a.new_zeros(linear.in_features, lora.a.shape[1])
            return lora._replace(a=zeros.index_add_(0, inputs, lora.a))

        weight = weight.with_permutation(inputs, linear.in_features)
        project = self.linear(Projection(weight, bias, tuple(map(over_all_inputs, loras))))
        all_gather = self.backend.all_gather
        return lambda x, step: project(all_gather(x, widths), step)

    def _read(self, module: Linear, region: WeightSlice) -> tuple[Weight, Tensor | None]:
        name, shape = module.name, (module.in_features, module.out_features)
        weight = self.checkpoint.matrix(name, *shape, region, module.transposed)
        return weight, self.checkpoint.bias(name, module.out_features)


def as_index(columns: Columns) -> Index:
    return torch.tensor(columns) if isinstance(columns, list) else columns


def _slice(run: range) -> slice:
    return slice(run.start, run.stop)


def _within(place: range, columns: Index) -> Index:
    return columns + place.start if isinstance(columns, Tensor) else _slice(place[columns])


def _in_stored_order(a: Tensor, order: Tensor | None) -> Tensor:
    """A group's padding repeats an input, whose copies then share its row of `a`."""
    return a if order is None else a[order] / torch.bincount(order)[order, None]


def _joined_bias(projections: Sequence[Projection]) -> Tensor | None:
    if all(projection.bias is None for projection in projections):
        return None
    parts = [torch.zeros(w.out_features) if bias is None else bias for w, bias, _ in projections]
    return torch.cat([part.float() for part in parts])
