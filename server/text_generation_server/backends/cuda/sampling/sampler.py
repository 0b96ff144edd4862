"""Samples a whole batch on the device, without ever making the host wait."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_server.backends.cuda.sampling.truncation import (
    Truncate,
    count_below,
    truncate_by_sorting,
)
from text_generation_server.backends.specs import SamplingParams

# Up to this k, torch's top-k spreads a row over the whole GPU, and leaves little for top-p to rank.
_LARGEST_RANKED = 1024


def sample(
    logits: Tensor, params: Sequence[SamplingParams], truncate: Truncate = truncate_by_sorting
) -> tuple[Tensor, Tensor]:
    """Like `HostBackend.sample`, but the token ids and log-probabilities stay on the device.

    A faulty row turns into NaN by arithmetic alone, and still yields an id in the vocabulary.
    """
    if all(own == SamplingParams() for own in params):
        tokens = logits.argmax(dim=1)
    else:
        tokens = _filter_and_sample(logits, params, truncate)
    return tokens, logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]


def _filter_and_sample(
    logits: Tensor, params: Sequence[SamplingParams], truncate: Truncate
) -> Tensor:
    """Each stage runs only on the rows that ask for it."""
    size = logits.shape[1]
    counts = {row: own.top_k for row, own in enumerate(params) if own.top_k and own.top_k < size}
    ranked = {row: count for row, count in counts.items() if count <= _LARGEST_RANKED}
    masses = {row: own.top_p for row, own in enumerate(params) if own.top_p}
    [temperatures], top, top_k, top_p, floors, typical_p, noises = _upload(
        logits.device,
        [(own.temperature or 1.0,) for own in params],
        [(row, count, masses.get(row, math.inf)) for row, count in ranked.items()],
        [(row, count) for row, count in counts.items() if row not in ranked],
        [(row, mass) for row, mass in masses.items() if row not in ranked],
        [(row, math.log(own.min_p)) for row, own in enumerate(params) if own.min_p],
        [(row, own.typical_p) for row, own in enumerate(params) if own.typical_p is not None],
        [(row, own.noise) for row, own in enumerate(params) if own.noise is not None],
    )

    # With the largest logit at zero, no temperature can overflow it.
    logits -= logits.amax(dim=1, keepdim=True)
    if any(own.temperature is not None for own in params):
        logits /= temperatures[:, None]
    if top.numel():
        rows, k = top[:2].long()
        logits[rows] = _keep_top(logits[rows], k[:, None], top[2, :, None], max(ranked.values()))
    if top_k.numel():
        truncate(logits, "top_k", top_k)
    if top_p.numel():
        truncate(logits, "top_p", top_p)
    if floors.numel():  # Min-p is a floor for the logits, as the likeliest token's is still zero.
        rows = floors[0].long()
        logits[rows] = _keep_above(logits[rows], floors[1, :, None])
    if typical_p.numel():
        truncate(logits, "typical_p", typical_p)
    if noises.shape[1] == len(params):
        return _inverse_cdf(logits.softmax(dim=1), noises[1, :, None])
    tokens = logits.argmax(dim=1)
    if noises.numel():
        rows = noises[0].long()
        tokens[rows] = _inverse_cdf(logits[rows].softmax(dim=1), noises[1, :, None])
    return tokens


def _upload(device: torch.device, *tables: Sequence[tuple[float, ...]]) -> list[Tensor]:
    """Each table as float64 [fields, records], all in one copy that the host does not wait for."""
    numbers = [number for table in tables for field in zip(*table, strict=True) for number in field]
    pinned = torch.tensor(numbers, dtype=torch.float64, pin_memory=device.type == "cuda")
    shapes = [(len(table[0]) if table else 0, len(table)) for table in tables]
    parts = pinned.to(device, non_blocking=True).split_with_sizes(list(map(math.prod, shapes)))
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _keep_top(logits: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> Tensor:
    """Top-k, then top-p. Both cut the same ranking, of which only the first `most` can matter."""
    ranked = logits.topk(most, dim=1).values
    last = top_k - 1
    # The sum is over the row and not the ranking, because ties with the k-th survive too.
    total = logits.exp().masked_fill_(logits < ranked.gather(1, last), 0).sum(dim=1, keepdim=True)
    last = last.minimum(count_below(ranked.exp() / total, top_p))
    return _keep_above(logits, ranked.gather(1, last))


def _keep_above(logits: Tensor, floors: Tensor) -> Tensor:
    return logits.masked_fill_(logits < floors, -math.inf)


def _inverse_cdf(probabilities: Tensor, noise: Tensor) -> Tensor:
    # A parallel scan may round upwards across a token that was ruled out, which must not win.
    cumulative = probabilities.cumsum(dim=1, dtype=torch.float64).mul_(probabilities > 0)
    beyond = cumulative > noise * cumulative.amax(dim=1, keepdim=True)
    return beyond.view(torch.uint8).argmax(dim=1)
