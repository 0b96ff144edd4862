"""The Triton kernel for top-k, top-p and typical-p, which finds a threshold by bisection.

Each rule ranks tokens by their logit's distance from a centre. That is zero for top-k and top-p.
For typical-p it is the expected logit, whose surprisal is the entropy.
"""

import triton
import triton.language as tl

_LARGEST_KEY = tl.constexpr(2**31 - 1)


# One binary serves every vocabulary, stride and alignment.
@triton.jit(do_not_specialize=["logits", "row_stride", "size", "rows", "settings"])
def truncate(logits, row_stride, size, rows, settings, rule: tl.constexpr, tile: tl.constexpr):
    """Grid: chosen rows. `rows` and `settings` are float64."""
    logits += tl.load(rows + tl.program_id(0)).to(tl.int64) * row_stride
    wanted, centre = tl.load(settings + tl.program_id(0)).to(tl.float32), 0.0
    if rule != "top_k":
        total, expected = _total_and_expected(logits, size, tile)
        wanted *= total
        if rule == "typical_p":
            centre = expected

    threshold = _threshold(logits, size, centre, wanted, rule == "top_k", tile)
    for first in range(0, size, tile):
        tokens = first + tl.arange(0, tile)
        is_beyond = tl.abs(_load(logits, first, size, tile) - centre) > threshold
        tl.store(logits + tokens, float("-inf"), is_beyond & (tokens < size))


@triton.jit
def _total_and_expected(logits, size, tile: tl.constexpr):
    """The softmax's denominator, and the mean of the logits under it."""
    totals, moments = tl.zeros((tile,), tl.float32), tl.zeros((tile,), tl.float32)
    for first in range(0, size, tile):
        x = _load(logits, first, size, tile)
        weights = tl.exp(x)
        totals += weights
        moments += weights * tl.where(weights > 0, x, 0.0)
    total = tl.sum(totals)
    return total, tl.sum(moments) / total


@triton.jit
def _threshold(logits, size, centre, wanted, counts: tl.constexpr, tile: tl.constexpr):
    """The least distance within which the tokens weigh `wanted`. With `counts`, each weighs 1.

    Distances are never negative, so their bits are ordered as integers, and 31 passes over the row
    always suffice. Each pass also moves a bound onto a real token, so far fewer are usual.
    """
    low, high = tl.full((), 0, tl.int32), tl.full((), _LARGEST_KEY, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        weights = tl.zeros((tile,), tl.float32)
        last_within = tl.full((tile,), -1, tl.int32)
        first_beyond = tl.full((tile,), _LARGEST_KEY, tl.int32)
        for first in range(0, size, tile):
            x = _load(logits, first, size, tile)
            keys = (x - centre).to(tl.int32, bitcast=True) & _LARGEST_KEY
            is_within = keys <= middle
            weights += tl.where(is_within, 1.0 if counts else tl.exp(x), 0.0)
            last_within = tl.maximum(last_within, tl.where(is_within, keys, -1))
            first_beyond = tl.minimum(first_beyond, tl.where(is_within, _LARGEST_KEY, keys))
        # A tiny p rounds to zero, and must still keep a token.
        weight = tl.sum(weights)
        is_enough = (weight >= wanted) & (weight > 0)
        low = tl.where(is_enough, low, tl.min(first_beyond))
        high = tl.where(is_enough, tl.max(last_within), high)
    # If no distance is enough, this is a NaN, and no token is beyond it.
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _load(logits, first, size, tile: tl.constexpr):
    tokens = first + tl.arange(0, tile)
    return tl.load(logits + tokens, tokens < size, other=float("-inf"))
