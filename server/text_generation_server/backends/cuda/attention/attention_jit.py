"""Triton kernels for paged attention.

A tile's rows are pairs of a token and a query head of one group, so a KV head is read once for all
the heads that share it. Scores are kept in base 2. Offsets into the cache are 64-bit, since one
layer's can pass 2**31 elements.

In latent attention `values` is None, and a value is the last `value_size` elements of its key.
`sinks` is None in a layer without them, as are the `beta` and `period` of a `Temperature`.
"""

import triton
import triton.language as tl

from text_generation_server.backends.cuda.operand_jit import float16_scale

_LOG2_E = tl.constexpr(1.4426950408889634)
# This is below every score but finite, so that a row that has seen no key avoids inf - inf.
_LOWEST = tl.constexpr(-1e30)
# Tiles of fewer rows are multiplied in registers.
_DOT_ROWS = tl.constexpr(8)
# These arguments change in value or alignment between launches, which must not recompile a kernel.
_VARYING = ["query_starts", "context_lengths", "block_tables", "table_stride", "window", "period"]


@triton.jit(do_not_specialize=[*_VARYING, "spans", "is_bidirectional"])
def prefill_attention(
    queries,
    keys,
    values,
    sinks,
    output,
    query_starts,
    context_lengths,
    block_tables,
    table_stride,
    spans,
    is_bidirectional,
    window,
    scale,
    beta,
    period,
    soft_cap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    value_size: tl.constexpr,
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
):
    """Grid: tiles, KV heads. It skips spans of one token or none.

    Span `s` owns the tiles from `query_starts[s] * group // tile_rows + s` on. That gives each span
    enough of them, and at most one too many, without a table to compute first.

    `is_bidirectional` has a flag for each span, or is None if all are causal.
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
    # Only the tile's own offset is 64-bit, since each row's stays in registers until the end.
    tile_start = ((first_token + first_row // group).to(tl.int64) * kv_heads + kv_head) * group
    heads = (rows // group - first_row // group) * (kv_heads * group) + rows % group
    cached = tl.load(context_lengths + span) - length
    positions, stop = cached + rows // group, cached + last_row // group + 1
    ahead = None
    if is_bidirectional is not None:
        sees_ahead = tl.load(is_bidirectional + span) != 0
        ahead, stop = tl.where(sees_ahead, length, 0), tl.where(sees_ahead, cached + length, stop)
    result, _ = _attend(
        queries + tile_start * head_size + heads * head_size,
        positions,
        _sink_scores(sinks, kv_head * group + rows % group, True),
        keys,
        values,
        kv_head,
        block_tables + span * table_stride,
        tl.maximum(cached + first_row // group + 1 - window, 0),
        stop,
        window,
        ahead,
        scale,
        beta,
        period,
        soft_cap,
        kv_heads,
        head_size,
        value_size,
        block_size,
        tile_keys,
    )
    _store_heads(output + tile_start * value_size + heads * value_size, result, real, value_size)


@triton.jit(do_not_specialize=_VARYING)
def decode_attention(
    queries,
    keys,
    values,
    sinks,
    output,
    parts,
    log_totals,
    arrivals,
    query_starts,
    context_lengths,
    block_tables,
    table_stride,
    window,
    scale,
    beta,
    period,
    soft_cap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    value_size: tl.constexpr,
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
):
    """Grid: tiles of query heads, splits, spans. It skips all but spans of one token.

    Each split takes an equal share of what the token really sees, in whole tiles of keys. If there
    are several, each writes its attention to `parts` [spans, query heads, splits, value size] and
    its weight to `log_totals`, and the last to arrive merges them. No program waits, and `arrivals`
    [spans, tiles] is left at zero for the next launch. A sink counts in the first split alone.
    """
    kv_head, tile = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    split, splits, span = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    token = tl.load(query_starts + span)
    context = tl.load(context_lengths + span)
    if tl.load(query_starts + span + 1) - token != 1:
        return

    seen = tl.minimum(context, window)
    share = tl.cdiv(seen, splits * tile_keys) * tile_keys
    used_splits = tl.cdiv(seen, share)
    if split >= used_splits:
        return

    start = context - seen + split * share
    heads, real = _tile_heads(kv_head, tile * tile_rows, group, tile_rows)
    token_heads = token.to(tl.int64) * kv_heads * group
    result, log_total = _attend(
        queries + (token_heads + heads) * head_size,
        tl.zeros_like(heads) + context - 1,
        _sink_scores(sinks, heads, split == 0),
        keys,
        values,
        kv_head,
        block_tables + span * table_stride,
        start,
        tl.minimum(start + share, context),
        window,
        None,
        scale,
        beta,
        period,
        soft_cap,
        kv_heads,
        head_size,
        value_size,
        block_size,
        tile_keys,
    )
    if used_splits == 1:
        _store_heads(output + (token_heads + heads) * value_size, result, real, value_size)
        return

    places = (span * kv_heads * group + heads) * splits + split
    _store_heads(parts + places * value_size, result, real, value_size)
    tl.store(log_totals + places, log_total, real)
    tl.debug_barrier()  # All threads must have stored before one of them signals.
    counter = arrivals + span * tl.num_programs(0) + tl.program_id(0)
    if tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == used_splits - 1:
        tl.store(counter, 0)
        # The merge leaves out the rows that only pad a tile for the tensor cores.
        rows: tl.constexpr = min(triton.next_power_of_2(group), tile_rows)
        own, is_own = _tile_heads(kv_head, tile * tile_rows, group, rows)
        first_places = (span * kv_heads * group + own) * splits
        merged = _merge_splits(parts, log_totals, first_places, used_splits, value_size)
        _store_heads(output + (token_heads + own) * value_size, merged, is_own, value_size)


@triton.jit
def _tile_heads(kv_head, first, group: tl.constexpr, rows: tl.constexpr):
    """Each row's query head, and whether it is real. Rows past the group repeat its last head."""
    members = first + tl.arange(0, rows)
    return kv_head * group + tl.minimum(members, group - 1), members < group


@triton.jit
def _sink_scores(sinks, heads, is_counted):
    """The score of each row's sink. Where there is none, it is one that any key outweighs."""
    scores = tl.full(heads.shape, _LOWEST, tl.float32)
    if sinks is not None:
        own = tl.maximum(tl.load(sinks + heads) * _LOG2_E, scores)
        scores = tl.where(is_counted, own, scores)
    return scores


@triton.jit
def _merge_splits(parts, log_totals, first_places, splits, head_size: tl.constexpr):
    """The splits' weighted average, summed in their own order and not in that of their arrival."""
    rows: tl.constexpr = first_places.shape[0]
    padded_size: tl.constexpr = triton.next_power_of_2(head_size)
    # The loads of this many splits can overlap, which is as many as the registers hold.
    in_flight: tl.constexpr = 8 if padded_size <= 128 else 1024 // padded_size
    dims = tl.arange(0, padded_size)[None, :]
    best = tl.full((rows, 1), _LOWEST, tl.float32)
    total = tl.zeros((rows, 1), tl.float32)
    result = tl.zeros((rows, padded_size), tl.float32)
    for first in tl.range(0, splits, in_flight, num_stages=1):
        places = first_places[:, None] + first
        logs, results, new_best = (), (), best
        for index in tl.static_range(in_flight):
            written = tl.full((1, 1), index, tl.int32) + first < splits
            part, wanted = parts + (places + index) * head_size + dims, written & (dims < head_size)
            # The loads bypass L1, which is not coherent between multiprocessors.
            logs += (tl.load(log_totals + places + index, written, _LOWEST, cache_modifier=".cg"),)
            results += (tl.load(part, wanted, 0.0, cache_modifier=".cg"),)
        for index in tl.static_range(in_flight):
            new_best = tl.maximum(new_best, logs[index])
        decay = tl.exp2(best - new_best)
        best, total, result = new_best, total * decay, result * decay
        for index in tl.static_range(in_flight):
            weight = tl.exp2(logs[index] - best)
            total, result = total + weight, result + results[index] * weight
    return result / total


@triton.jit
def _attend(
    query_rows,
    query_positions,
    sink_scores,
    keys,
    values,
    kv_head,
    table,
    start,
    stop,
    window,
    ahead,
    scale,
    beta,
    period,
    soft_cap: tl.constexpr,
    kv_heads: tl.constexpr,
    head_size: tl.constexpr,
    value_size: tl.constexpr,
    block_size: tl.constexpr,
    tile_keys: tl.constexpr,
):
    """Online softmax over positions `start` to `stop`: each row's result, and log2 of its weight.

    No other position is read, as a weight of zero would not cancel a stale NaN. `stop` is either a
    whole number of tiles from `start`, or after every query. So the causal mask hides the end of a
    partial tile, which repeats the last position, and the loads need no mask.

    Unless `ahead` is None, a query also sees that many later positions, as far as `stop`.
    """
    # A latent head is multiplied in two parts, since a tile of 64 + 512 would be padded to 1,024.
    rope_size: tl.constexpr = head_size - value_size
    stored: tl.constexpr = keys.dtype.element_ty
    keys += kv_head * head_size
    if values is not None:
        values += kv_head * head_size
    query = _load_heads(query_rows + rope_size, value_size)
    if rope_size > 0:
        rope_query = _load_heads(query_rows, rope_size)
    if query.dtype == tl.bfloat16 and (stored.is_fp8() or stored.is_int()):
        # 8-bit floats widen to float16 in far fewer instructions than to bfloat16. A row's largest
        # value lands between 2**14 and 2**15, so none overflows, and those within a factor of
        # 2**31 of it keep all of bfloat16's bits.
        largest = _largest(query)
        if rope_size > 0:
            largest = tl.maximum(largest, _largest(rope_query))
        factors, inverses = float16_scale(largest)
        query, scale = (query * inverses).to(tl.float16), scale * factors
        if rope_size > 0:
            rope_query = (rope_query * inverses).to(tl.float16)
    if beta is not None:
        scale *= 1 + beta * tl.log(1.0 + query_positions[:, None] // period)
    # A sink is a first key whose value is zero.
    best, total = sink_scores, tl.full(query_positions.shape, 1.0, tl.float32)
    result = tl.zeros(query.shape, tl.float32)

    for first in range(start, stop, tile_keys):
        positions = first + tl.arange(0, tile_keys)
        # As unsigned, a position is divided by the block size with one shift.
        read = tl.minimum(positions, stop - 1).to(tl.uint32)
        slots = tl.load(table + read // block_size) * block_size + read % block_size
        places = slots.to(tl.int64) * (kv_heads * head_size)
        key = _load_cached(keys + places + rope_size, value_size, query)
        value = key if values is None else _load_cached(values + places, value_size, query)

        scores = _scores(query, key)
        if rope_size > 0:
            scores += _scores(rope_query, _load_cached(keys + places, rope_size, rope_query))
        if soft_cap is None:
            scores *= scale * _LOG2_E
        else:
            # tanh(x) is 1 - 2 / (1 + exp(2 x)), which stays right when the power overflows.
            power = tl.exp2(scores * (scale * (2 * _LOG2_E / soft_cap)))
            scores = (1 - 2 / (1 + power)) * (soft_cap * _LOG2_E)
        reach = window
        if ahead is not None:
            # Moving the keys back lets the causal mask pass later ones. Those from `stop` on stay
            # where they are, after every query.
            positions = tl.where(positions < stop, positions - ahead, positions)
            reach = window + ahead
        # As unsigned, the distance to a later position is huge, so one test masks those as well.
        distances = (query_positions[:, None] - positions[None, :]).to(tl.uint32, bitcast=True)
        scores = tl.where(distances < reach.to(tl.uint32), scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, axis=1)
        result = _add_values(result * decay[:, None], weights, value)

    return result / total[:, None], best + tl.log2(total)


@triton.jit
def _scores(query, key):
    """`query @ key.T`. A short tile is multiplied in registers.

    Without tensor cores, `tl.dot` reads both operands from shared memory, with bank conflicts.
    """
    rows: tl.constexpr = query.shape[0]
    if rows >= _DOT_ROWS:
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    else:
        query = query.to(tl.float32).reshape(rows, 1, query.shape[1])
        scores = tl.sum(query * _for_every_row(key), axis=2)
    return scores


@triton.jit
def _add_values(result, weights, value):
    """`result + weights @ value`, in the same two ways as `_scores`."""
    if weights.shape[0] >= _DOT_ROWS:
        result = tl.dot(weights.to(value.dtype), value, result, input_precision="ieee")
    else:
        result += tl.sum(weights[:, :, None] * _for_every_row(value), axis=1)
    return result


@triton.jit
def _for_every_row(tile):
    """The tile as float32 [1, keys, size]. Indexing with None would go through shared memory."""
    return tile.to(tl.float32).reshape(1, tile.shape[0], tile.shape[1])


@triton.jit
def _largest(rows):
    return tl.max(tl.abs(rows.to(tl.float32)), axis=1, keep_dims=True)


@triton.jit
def _load_heads(rows, size: tl.constexpr):
    """A tile [rows, padded size], which is wide enough for `tl.dot`."""
    padded_size: tl.constexpr = triton.next_power_of_2(max(size, 16))
    dims = tl.arange(0, padded_size)[None, :]
    return tl.load(rows[:, None] + dims, dims < size, other=0.0)


@triton.jit
def _load_cached(rows, size: tl.constexpr, query):
    """A tile [keys, padded size] of the cache, with the width and the type of `query`.

    A cache of int8 holds the bytes of e4m3, for devices that cannot convert it.
    """
    stored: tl.constexpr = rows.dtype.element_ty
    packed: tl.constexpr = 4 if stored == tl.int8 else 1
    if stored == tl.int8:
        rows = rows.to(tl.pointer_type(tl.uint32))
    columns = tl.arange(0, query.shape[1] // packed)[None, :]
    tile = tl.load(rows[:, None] + columns, columns < size // packed, 0.0)
    if stored == tl.int8:
        tile = _converted_once(_decode_e4m3(tile))
    elif stored.is_fp8():
        tile = _converted_once(tile.to(tl.float16))
    return tile.to(query.dtype)


@triton.jit
def _converted_once(halves):
    """The float16 tile unchanged, behind a reduction that compiles to no instruction.

    Triton moves elementwise work between a load and `tl.dot` into the layout of the dot's operand.
    There every warp would convert the whole tile, and read values a byte at a time. It moves
    nothing across a reduction, so each thread converts only the bytes that it loaded.
    """
    bits = halves.to(tl.int16, bitcast=True)
    return tl.max(tl.join(bits, bits), axis=2).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _decode_e4m3(words):
    """Words [keys, n] of four e4m3 bytes each, as float16 [keys, 4 n]."""
    bits = tl.interleave(_odd_bytes_as_halves(words << 8), _odd_bytes_as_halves(words))
    return bits.to(tl.float16, bitcast=True) * 256  # The exponent biases differ by 8.


@triton.jit
def _odd_bytes_as_halves(words):
    """Moves the fields of bytes 1 and 3 into those of float16, both at once."""
    magnitudes = (words >> 1) & 0x3F803F80
    # Only NaN has all seven bits set. Its carry fills the exponent, which makes a NaN of float16.
    pairs = (words & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000)
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))


@triton.jit
def _store_heads(rows, heads, real, head_size: tl.constexpr):
    dims = tl.arange(0, heads.shape[1])[None, :]
    tl.store(rows[:, None] + dims, heads, real[:, None] & (dims < head_size))
