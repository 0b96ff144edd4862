"""The projections on either side of attention, cut by head."""

from dataclasses import replace

import torch

from text_generation_server.backends.base import AttentionSpec, Backend
from text_generation_server.distributed.partition import partition_features, partition_heads
from text_generation_server.layers.linear import Adaptable, Linear
from text_generation_server.layers.projection import Projection, StoredProjection
from text_generation_server.weights import BLOCK_ROWS, PackedMatrix


class AttentionHeads:
    """This shard's heads of one layer, whose attention as a whole is `whole`."""

    def __init__(self, backend: Backend, whole: AttentionSpec) -> None:
        self._backend, self._size = backend, whole.head_size
        self._shares = partition_heads(whole.query_heads, whole.kv_heads, backend.group.size)
        self._own = own = self._shares[backend.group.rank]
        self.spec = replace(whole, query_heads=len(own.query), kv_heads=len(own.kv))

    def qkv(self, q: StoredProjection, k: StoredProjection, v: StoredProjection) -> Linear:
        query, kv = (
            slice(heads.start * self._size, heads.stop * self._size) for heads in self._own
        )
        return Linear(self._backend, q.read_columns(query), k.read_columns(kv), v.read_columns(kv))

    def interleaved_qkv(self, qkv: StoredProjection) -> Linear:
        """From one matrix that has the query, key and value of each head in turn."""
        own = self._own.query
        by_head = torch.arange(qkv.outputs).view(-1, 3, self._size)[own.start : own.stop]
        return Linear(self._backend, qkv.read_columns(by_head.transpose(0, 1).flatten()))

    def output(self, projection: StoredProjection) -> Adaptable:
        """From this shard's heads to its term of the output, for `all_reduce` to add up."""
        backend, group = self._backend, self._backend.group
        if group.size == 1:
            return Linear(backend, projection.read())
        widths = [len(share.query) * self._size for share in self._shares]
        order = projection.input_order()
        is_packed = projection.checkpoint.is_packed(projection.module)
        if order is None and not (is_packed and any(width % BLOCK_ROWS for width in widths)):
            start = self._own.query.start * self._size
            return Linear(backend, projection.read_rows(range(start, start + widths[group.rank])))

        # The blocks of stored rows mix heads, so each shard needs the outputs of all heads.
        order = torch.arange(projection.inputs) if order is None else order
        rows = partition_features(len(order), group.size)[group.rank]
        matrix, bias, updates = projection.read_rows(rows)
        assert isinstance(matrix, PackedMatrix)
        own_inputs = order[rows.start : rows.stop]
        matrix = replace(matrix, permutation=own_inputs, in_features=projection.inputs)
        updates = tuple(
            each._replace(a=torch.zeros_like(whole.a).index_add_(0, own_inputs, each.a))
            for each, whole in zip(updates, projection.updates, strict=True)
        )
        multiply = Linear(backend, Projection(matrix, bias, updates))
        return lambda attended, adapters: multiply(backend.all_gather(attended, widths), adapters)
