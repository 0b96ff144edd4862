"""Triton kernels for paged attention.

A tile's rows are pairs of a token and a query head of one group, so a KV head is read once for all
the heads that share it. Scores are kept in base 2. Offsets into the cache are 64-bit, since one
layer's can pass 2**31 elements.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
# This is below every score but finite, so that a row that has seen no key avoids inf - inf.
_LOWEST = tl.constexpr(-1e30)
# These arguments change in value or alignment from step to step, which must not recompile a kernel.
_VARYING = ["query_starts", "context_lengths", "block_tables", "table_stride", "window"]


@triton.jit(do_not_specialize=[*_VARYING, "spans"])
def prefill_attention(
    queries,
    keys,
    values,
    output,
    query_starts,
    context_lengths,
    block_tables,
    table_stride,
    spans,
    window,
    scale,
    soft_cap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
):
    """Grid: tiles, KV heads. It skips spans of one token.

    Span `s` owns the tiles from `query_starts[s] * group // tile_rows + s` on. That gives each span
    enough of them, and at most one too many, without a table to compute first.
    """
    # A prompt's last tiles see the most keys, so they start first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    span, beyond = 0, spans
    while beyond - span > 1:
        middle = (span + beyond) // 2
        reached = tl.load(query_starts + middle) * group // tile_rows + middle <= tile
        span, beyond = tl.where(reached, middle, span), tl.where(reached, beyond, middle)

    first_token = tl.load(query_starts + span)
    length = tl.load(query_starts + span + 1) - first_token
    first_row = (tile - first_token * group // tile_rows - span) * tile_rows
    if (length == 1) | (first_row >= length * group):
        return

    # Rows past the span's end repeat its last one, and are not stored.
    last_row = tl.minimum(first_row + tile_rows, length * group) - 1
    real = first_row + tl.arange(0, tile_rows) <= last_row
    rows = tl.minimum(first_row + tl.arange(0, tile_rows), last_row)
    heads = ((first_token + rows // group).to(tl.int64) * kv_heads + kv_head) * group + rows % group
    cached = tl.load(context_lengths + span) - length
    result, _ = _attend(
        queries + heads * head_size,
        cached + rows // group,
        keys + kv_head * head_size,
        values + kv_head * head_size,
        block_tables + span * table_stride,
        tl.maximum(cached + first_row // group + 1 - window, 0),
        cached + last_row // group + 1,
        window,
        scale,
        soft_cap,
        kv_heads,
        head_size,
        block_size,
        tile_keys,
    )
    _store_heads(output + heads * head_size, result, real, head_size)


@triton.jit(do_not_specialize=_VARYING)
def decode_attention(
    queries,
    keys,
    values,
    parts,
    log_totals,
    query_starts,
    context_lengths,
    block_tables,
    table_stride,
    window,
    scale,
    soft_cap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
):
    """Grid: tiles of query heads, splits, spans. It skips spans of several tokens.

    Each split takes an equal share of what the token really sees. It writes its attention over that
    share to `parts` [spans, query heads, splits, head size], and its weight to `log_totals`.
    """
    kv_head, tile = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    split, splits, span = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    token = tl.load(query_starts + span)
    context = tl.load(context_lengths + span)
    if tl.load(query_starts + span + 1) - token != 1:
        return

    seen = tl.minimum(context, window)
    share = tl.cdiv(seen, splits * tile_keys) * tile_keys
    start = context - seen + split * share
    group_heads = tile * tile_rows + tl.arange(0, tile_rows)
    heads = kv_head * group + tl.minimum(group_heads, group - 1)
    result, log_total = _attend(
        queries + (token.to(tl.int64) * kv_heads * group + heads) * head_size,
        tl.zeros_like(group_heads) + context - 1,
        keys + kv_head * head_size,
        values + kv_head * head_size,
        block_tables + span * table_stride,
        start,
        tl.minimum(start + share, context),
        window,
        scale,
        soft_cap,
        kv_heads,
        head_size,
        block_size,
        tile_keys,
    )
    places = (span * kv_heads * group + heads) * splits + split
    _store_heads(parts + places * head_size, result, group_heads < group, head_size)
    tl.store(log_totals + places, log_total, group_heads < group)


@triton.jit(do_not_specialize=["query_starts", "splits"])
def merge_splits(
    parts,
    log_totals,
    query_starts,
    output,
    splits,
    head_size: tl.constexpr,
    max_splits: tl.constexpr,
):
    """Grid: query heads, spans. Averages what `decode_attention` wrote, by weight."""
    head, query_heads, span = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    token = tl.load(query_starts + span)
    if tl.load(query_starts + span + 1) - token != 1:
        return

    padded_size: tl.constexpr = triton.next_power_of_2(head_size)
    dims, split = tl.arange(0, padded_size), tl.arange(0, max_splits)
    inside, written = dims < head_size, split < splits
    places = (span * query_heads + head) * splits + split
    logs = tl.load(log_totals + places, written, other=_LOWEST)
    pointers = parts + places[:, None] * head_size + dims[None, :]
    results = tl.load(pointers, written[:, None] & inside[None, :], other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(results * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(output + (token.to(tl.int64) * query_heads + head) * head_size + dims, merged, inside)


@triton.jit
def _attend(
    query_rows,
    query_positions,
    keys,
    values,
    table,
    start,
    stop,
    window,
    scale,
    soft_cap: tl.constexpr,
    kv_heads: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
    tile_keys: tl.constexpr,
):
    """Online softmax over positions `start` to `stop`: each row's result, and log2 of its weight.

    No other position is read, as a weight of zero would not cancel a stale NaN. `stop` is either a
    whole number of tiles from `start`, or after every query.
    """
    padded_size: tl.constexpr = triton.next_power_of_2(max(head_size, 16))
    dims = tl.arange(0, padded_size)[None, :]
    inside = dims < head_size
    query = tl.load(query_rows[:, None] + dims, inside, other=0.0)
    best = tl.full(query_positions.shape, _LOWEST, tl.float32)
    total = tl.zeros(query_positions.shape, tl.float32)
    result = tl.zeros(query.shape, tl.float32)

    for first in range(start, stop, tile_keys):
        positions = first + tl.arange(0, tile_keys)
        wanted = positions < stop
        blocks = tl.load(table + positions // block_size, wanted, other=0)
        slots = blocks.to(tl.int64) * block_size + positions % block_size
        places = slots[:, None] * (kv_heads * head_size) + dims
        key = _load_cached(keys + places, wanted[:, None] & inside, query.dtype)
        value = _load_cached(values + places, wanted[:, None] & inside, query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if soft_cap is None:
            scores *= scale * _LOG2_E
        else:
            # tanh(x) is 1 - 2 / (1 + exp(2 x)), which stays right when the power overflows.
            power = tl.exp2(scores * (scale * (2 * _LOG2_E / soft_cap)))
            scores = (1 - 2 / (1 + power)) * (soft_cap * _LOG2_E)
        # As unsigned, the distance to a later position is huge, so one test masks those as well.
        distances = (query_positions[:, None] - positions[None, :]).to(tl.uint32, bitcast=True)
        scores = tl.where(distances < window.to(tl.uint32), scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, axis=1)
        result *= decay[:, None]
        result = tl.dot(weights.to(query.dtype), value, result, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    return result / total[:, None], best + tl.log2(total)


@triton.jit
def _load_cached(pointers, mask, dtype: tl.constexpr):
    """A cache of int8 holds the bytes of e4m3, for devices that cannot convert it."""
    x = tl.load(pointers, mask, other=0.0)
    if x.dtype == tl.int8:
        # Shift the bits into float16's fields, and clear the sign extension. The factor makes up
        # for the exponent biases, which differ by 8.
        halves = ((x.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256
        x = tl.where((x & 0x7F) == 0x7F, float("nan"), halves)
    elif x.dtype.is_fp8():
        x = x.to(tl.float16)
    return x.to(dtype)


@triton.jit
def _store_heads(rows, heads, real, head_size: tl.constexpr):
    dims = tl.arange(0, heads.shape[1])[None, :]
    tl.store(rows[:, None] + dims, heads, real[:, None] & (dims < head_size))
