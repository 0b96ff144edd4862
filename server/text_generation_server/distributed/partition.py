"""Which heads, rows and columns each shard takes. Nothing needs to divide evenly."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

_BLOCK = 32
"""A packed matrix can be cut between any two blocks of this many rows."""

_GROUP = 128
"""The usual group. Some GPU kernels take only whole ones."""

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


def partition_features(total: int, count: int) -> list[range]:
    """Rows or columns: in whole groups if that is nearly even, or else in whole blocks."""
    if total >= count * _GROUP * _GROUPS_FOR_BALANCE:
        return partition(total, count, _GROUP)
    return partition(total, count, _BLOCK if total >= count * _BLOCK else 1)


def partition_heads(query_heads: int, kv_heads: int, count: int) -> list[Heads]:
    """Whole KV heads if there are enough. Otherwise shards copy one, and divide its queries."""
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


def require_workable(config: Config, count: int, is_quantized: bool) -> None:
    """Refuses a count that would leave a shard without a head, or without a block of rows."""
    if count == 1:
        return
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if min(heads, kv_heads) <= 0:
        raise config.invalid(
            "num_key_value_heads" if heads > 0 else "num_attention_heads", "positive"
        )
    attended = heads * config.integer("head_dim", config.integer("hidden_size") // heads)
    inner = config.integer("intermediate_size")
    rows = min(attended, inner, config.integer("moe_intermediate_size", inner))
    unit = _BLOCK if is_quantized else 1
    most, parts = min((heads, "attention heads"), (max(rows // unit, 1), "blocks in a matrix"))
    if count > most:
        even = [
            str(n)
            for n in range(1, most + 1)
            if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)
        ]
        raise UserError(
            f"{count} shards cannot share the {most} {parts} of this model; "
            f"give --num-shard from 1 to {most} (the heads divide evenly among {', '.join(even)})"
        )
