"""Which heads, rows and columns each shard takes. Nothing needs to divide evenly."""

from itertools import pairwise
from typing import NamedTuple

BLOCK = 32
"""A packed matrix can be partitioned between any two blocks of this many rows."""

_GROUP = 128
"""The usual quantization group size. Some GPU kernels take only whole groups."""

_GROUPS_FOR_BALANCE = 16


class Heads(NamedTuple):
    """One shard's query heads, and the key and value heads that those read."""

    query: range
    kv: range


def partition(total: int, count: int, unit: int = 1) -> list[range]:
    """`count` consecutive runs that cover `total`, as equal as multiples of `unit` can be."""
    units = -(-total // unit)
    bounds = [min(units * index // count * unit, total) for index in range(count + 1)]
    return [range(*pair) for pair in pairwise(bounds)]


def partition_features(total: int, count: int, stored_unit: int = 1) -> list[range]:
    """Partitions rows or columns in whole groups if that is nearly even, or else in blocks.

    A matrix may be stored in runs of `stored_unit`, of which a shard must keep and multiply each
    that it touches. Whole runs are then never slower than an even partition, and take less memory.
    """
    if stored_unit > 1 and total >= count * stored_unit:
        return partition(total, count, stored_unit)
    if total >= count * _GROUP * _GROUPS_FOR_BALANCE:
        return partition(total, count, _GROUP)
    return partition(total, count, BLOCK if total >= count * BLOCK else 1)


def partition_heads(query_heads: int, kv_heads: int, count: int) -> list[Heads]:
    """Shards get whole KV heads. If there are too few, they replicate one and split its queries."""
    ratio = query_heads // kv_heads
    if count <= kv_heads:
        return [
            Heads(range(kv.start * ratio, kv.stop * ratio), kv) for kv in partition(kv_heads, count)
        ]
    return [
        Heads(range(kv * ratio + part.start, kv * ratio + part.stop), range(kv, kv + 1))
        for kv, sharers in enumerate(partition(count, kv_heads))
        for part in partition(ratio, len(sharers))
    ]
