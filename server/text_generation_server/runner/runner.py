"""Steps on the host: each has run, and must be collected, before the next is launched.

Logits are handled in NumPy, since a torch call takes tens of microseconds once the weights have
swept the processor's caches.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from text_generation_server.backends.base import Logits
from text_generation_server.backends.specs import SamplingParams
from text_generation_server.pb.shard_pb2 import WarmupRequest
from text_generation_server.runner.base import BaseRunner
from text_generation_server.runner.model import Model
from text_generation_server.runner.report import Outcome
from text_generation_server.runner.sampling import LARGEST_LOGIT
from text_generation_server.runner.slots import Pick
from text_generation_server.runner.vocabulary import MASK_BIASES, Mask
from text_generation_server.utils.errors import UserError

# The rest is left to activations, the router and whatever else the machine runs.
_CACHE_SHARE_OF_FREE_MEMORY = 0.8
# A block costs memory once it is written, so this bounds what an idle server holds for prefixes.
_IDLE_SHARE_OF_FREE_MEMORY = 0.1

_TOKENS_PER_PEAK = 128
_HOST = torch.device("cpu")


class Runner(BaseRunner[list[Outcome]]):
    scoring_tokens = 64

    def __init__(self, model: Model, limits: WarmupRequest) -> None:
        super().__init__(model, limits)
        backend = self._backend = model.backend
        self.num_blocks, self.max_idle_blocks = _count_blocks(model, limits.max_cache_tokens)
        caches = model.caches.allocate(self.num_blocks)
        max_tokens = limits.max_step_tokens + limits.max_step_draft_tokens
        max_outputs = max(limits.num_slots + limits.max_step_draft_tokens, self.scoring_tokens)
        self._forward = backend.compile(partial(model.forward, caches), max_tokens, max_outputs)
        self._view: tuple[Tensor | None, Logits] = None, np.empty(0, np.float32)
        self.try_one_token()

    def _score(self, logits: Tensor, targets: list[int], top_n: int) -> list[Outcome]:
        rows = self._usable(logits)
        choices = self._backend.sample(rows, [SamplingParams()] * len(targets))
        return [
            _outcome(row, target, choice, top_n)
            for row, target, choice in zip(rows, targets, choices, strict=True)
        ]

    def _sample(
        self, logits: Tensor, picks: Sequence[Pick], masks: Mapping[int, Mask]
    ) -> list[Outcome]:
        rows = self._usable(logits)
        for index, pick in enumerate(picks):
            if pick.slot.sampler.alters_logits or pick.slot.number in masks:
                self._process(rows[index], pick, masks.get(pick.slot.number))
        draws = [slot.sampler.draw(position) for slot, position, _ in picks]
        outcomes = [Outcome(*choice) for choice in self._backend.sample(rows, draws)]
        for index, pick in enumerate(picks):
            if top_n := pick.slot.top_n_tokens:
                chosen = outcomes[index]
                outcomes[index] = _outcome(rows[index], chosen.token_id, chosen[:2], top_n)
        return outcomes

    def _fetch(self, results: list[list[Outcome]]) -> Callable[[], list[list[Outcome]]]:
        return lambda: results

    @np.errstate(all="ignore")  # Faulty logits are reported as their request's failure.
    def _process(self, row: Logits, pick: Pick, mask: Mask | None) -> None:
        sampler = pick.slot.sampler
        if len(sampler.biased_ids):
            row[sampler.biased_ids] += sampler.biases
        if sampler.watermark:
            bias = sampler.watermark.bias(pick.previous_token, self.vocabulary.head_size, _HOST)
            row += bias.numpy()[: len(row)]
        if sampler.penalizes:
            sampler.penalize(row, pick.assumed)
        if mask is not None:
            row += MASK_BIASES.take(mask, axis=0).ravel()[: len(row)]

    def _usable(self, logits: Tensor) -> Logits:
        viewed, rows = self._view
        if logits is not viewed:  # A recording gives the same tensor for the same number of rows.
            rows = logits.numpy()[:, : self.vocabulary.size]
            self._view = logits, rows
        if len(self.vocabulary.unused_ids):
            rows[:, self.vocabulary.unused_ids] = -math.inf
        return rows


def _outcome(row: Logits, token_id: int, known: tuple[int, float], top_n: int) -> Outcome:
    """Log-probabilities come from one that is known, so that all share its normalizer."""
    known_id, known_logprob = known
    if math.isnan(known_logprob):
        return Outcome(token_id, math.nan)
    top_ids = _likeliest(row, top_n) if top_n else []
    logprob, *top_logprobs = (row[[token_id, *top_ids]] - row[known_id] + known_logprob).tolist()
    return Outcome(token_id, logprob, top_ids, top_logprobs)


def _likeliest(row: Logits, count: int) -> list[int]:
    """Up to `count` token ids, best first and then lowest first, without those ruled out."""
    # At least `count` tokens reach the `count`-th highest peak, and few more, so little is sorted.
    peaks = np.sort(np.maximum.reduceat(row, np.arange(0, len(row), _TOKENS_PER_PEAK)))
    least = peaks[-count] if count <= len(peaks) else -math.inf
    ids = np.flatnonzero(row >= max(least, -LARGEST_LOGIT))
    best: list[int] = ids[np.argsort(-row[ids], kind="stable")[:count]].tolist()
    return best


def _count_blocks(model: Model, max_tokens: int) -> tuple[int, int]:
    """How many blocks the cache has, and how many of them it may keep for no request."""
    backend = model.backend
    block_bytes = model.caches.block_bytes
    free = backend.free_bytes()
    fitting = int(free * _CACHE_SHARE_OF_FREE_MEMORY) // block_bytes
    count = min(fitting, model.caches.blocks_for(max_tokens))
    if count == 0:
        raise UserError(
            f"The KV cache needs at least {block_bytes} bytes, but {free} are free; "
            "free some memory or use a smaller model"
        )
    return count, int(free * _IDLE_SHARE_OF_FREE_MEMORY) // block_bytes
