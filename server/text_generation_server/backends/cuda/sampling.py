"""Samples a whole batch on the device, without ever making the host wait."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_server.backends.specs import SamplingParams


def sample(logits: Tensor, params: Sequence[SamplingParams]) -> tuple[Tensor, Tensor]:
    """Like `HostBackend.sample`, but the token ids and log-probabilities stay on the device.

    A faulty row turns into NaN by arithmetic alone, and still yields an id in the vocabulary.
    """
    if all(own == SamplingParams() for own in params):
        tokens = logits.argmax(dim=1)
    else:
        tokens = _filter_and_sample(logits, params)
    return tokens, logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]


def _filter_and_sample(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Each stage runs only on the rows that ask for it."""
    size = logits.shape[1]
    counts = [min(own.top_k or size, size) for own in params]
    top = [row for row, own in enumerate(params) if counts[row] < size or own.top_p is not None]
    floors = {row: math.log(own.min_p) for row, own in enumerate(params) if own.min_p}
    typical = {row: own.typical_p for row, own in enumerate(params) if own.typical_p is not None}
    noisy = {row: own.noise for row, own in enumerate(params) if own.noise is not None}
    [temperatures], top_settings, floor_settings, typical_settings, noise_settings = _upload(
        logits.device,
        [(own.temperature or 1.0,) for own in params],
        [(row, counts[row], params[row].top_p or math.inf) for row in top],
        list(floors.items()),
        list(typical.items()),
        list(noisy.items()),
    )

    # With the largest logit at zero, no temperature can overflow it.
    logits -= logits.amax(dim=1, keepdim=True)
    if any(own.temperature is not None for own in params):
        logits /= temperatures[:, None]
    if top:
        rows, top_k = top_settings[:2].long()
        most = max(counts[row] for row in top)
        logits[rows] = _keep_top(logits[rows], top_k[:, None], top_settings[2, :, None], most)
    if floors:  # Min-p is a floor for the logits, because the likeliest token's is still zero.
        rows = floor_settings[0].long()
        kept = logits[rows]
        logits[rows] = kept.masked_fill_(kept < floor_settings[1, :, None], -math.inf)
    if typical:
        rows = typical_settings[0].long()
        logits[rows] = _keep_typical(logits[rows], typical_settings[1, :, None])
    if len(noisy) == len(params):
        return _inverse_cdf(logits, noise_settings[1, :, None])
    tokens = logits.argmax(dim=1)
    if noisy:
        rows = noise_settings[0].long()
        tokens[rows] = _inverse_cdf(logits[rows], noise_settings[1, :, None])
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
    whole = most == logits.shape[1]
    ranked = (logits.sort(dim=1, descending=True) if whole else logits.topk(most, dim=1)).values
    last = top_k - 1
    # The sum is over the row and not the ranking, because ties with the k-th survive too.
    total = logits.exp().masked_fill_(logits < ranked.gather(1, last), 0).sum(dim=1, keepdim=True)
    last = last.minimum(_count_below(ranked.exp() / total, top_p))
    return logits.masked_fill_(logits < ranked.gather(1, last), -math.inf)


def _keep_typical(logits: Tensor, mass: Tensor) -> Tensor:
    """Keeps the tokens whose surprisal is nearest to the entropy."""
    probabilities = logits.softmax(dim=1)
    entropy = torch.special.entr(probabilities).sum(dim=1, keepdim=True)
    distances = (logits.log_softmax(dim=1) + entropy).abs_()
    ranked, order = distances.sort(dim=1)
    last = _count_below(probabilities.gather(1, order), mass).clamp_(max=logits.shape[1] - 1)
    return logits.masked_fill_(distances > ranked.gather(1, last), -math.inf)


def _count_below(probabilities: Tensor, mass: Tensor) -> Tensor:
    """How many of each row's running sums fall short of `mass`."""
    return (probabilities.cumsum(dim=1, dtype=torch.float64) < mass).sum(dim=1, keepdim=True)


def _inverse_cdf(logits: Tensor, noise: Tensor) -> Tensor:
    probabilities = logits.softmax(dim=1)
    # A parallel scan may round upwards across a token that was ruled out, which must not win.
    cumulative = probabilities.cumsum(dim=1, dtype=torch.float64).mul_(probabilities > 0)
    beyond = cumulative > noise * cumulative.amax(dim=1, keepdim=True)
    return beyond.view(torch.uint8).argmax(dim=1)
