"""The CPU runner. A step has finished when `launch` returns, and its logits are NumPy arrays."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from text_generation_server.backends.base import BatchOperation, HostBackend, Logits
from text_generation_server.backends.specs import SamplingParams
from text_generation_server.pb.shard_pb2 import WarmupRequest
from text_generation_server.runner.arrays import HostArrays
from text_generation_server.runner.base import ModelRunner
from text_generation_server.runner.cache_budget import CacheBudget
from text_generation_server.runner.logit_processors import LogitProcessors
from text_generation_server.runner.model import ServedModel
from text_generation_server.runner.penalties import LARGEST_LOGIT, HostPenalties
from text_generation_server.runner.proposers import Proposer
from text_generation_server.runner.proposers.drafter import Drafter
from text_generation_server.runner.report import TokenResult
from text_generation_server.runner.slots import SamplingPosition
from text_generation_server.runner.vocabulary import Mask
from text_generation_server.utils.errors import UserError

# The rest is left to activations, the router and whatever else the machine runs.
_CACHE_SHARE_OF_FREE_MEMORY = 0.8
# A block takes memory once it is written, so this bounds an idle server's prefix cache.
_IDLE_SHARE_OF_FREE_MEMORY = 0.1

_TOP_N_CHUNK = 128


class CpuModelRunner(ModelRunner[list[TokenResult]]):
    scoring_tokens = 64

    def __init__(
        self, model: ServedModel, limits: WarmupRequest, proposer: Proposer | None = None
    ) -> None:
        budget, free = CacheBudget(model.caches, limits, proposer), model.backend.free_bytes()
        if (memory := int(free * _CACHE_SHARE_OF_FREE_MEMORY)) < budget.least_bytes:
            raise UserError(
                f"The KV cache needs at least {budget.least_bytes} bytes, but {free} are free; "
                "free some memory or use a smaller model"
            )
        super().__init__(model, limits, budget.divide(memory))
        self.idle_bytes = int(free * _IDLE_SHARE_OF_FREE_MEMORY)
        self._processors = LogitProcessors(self.vocabulary, HostArrays(), HostPenalties())
        assert isinstance(model.backend, HostBackend)
        self._backend = model.backend
        self.caches = caches = model.caches.allocate(*self.sizes)
        max_tokens = limits.max_step_tokens + limits.max_step_draft_tokens
        max_outputs = max(limits.num_slots + limits.max_step_draft_tokens, self.scoring_tokens)
        self._capacity = max_tokens, max_outputs
        self._forward = model.compile(caches, max_tokens, max_outputs)
        if proposer and limits.max_row_draft_tokens:
            compiled = proposer.compile(caches, self.sizes.num_blocks, max_tokens, max_outputs)
            self._drafter = Drafter(compiled, self._sample_drafts)
        self._view: tuple[Tensor | None, Logits] = None, np.empty(0, np.float32)
        self.dummy_run_one_token()

    def _compile(self, forward: BatchOperation) -> BatchOperation:
        return self._backend.compile(forward, *self._capacity)

    def _score(self, logits: Tensor, targets: list[int], top_n: int) -> list[TokenResult]:
        rows = self._vocabulary_logits(logits)
        choices = self._backend.sample(rows, [SamplingParams()] * len(targets))
        return [
            _token_result(row, target, choice, top_n)
            for row, target, choice in zip(rows, targets, choices, strict=True)
        ]

    def _sample(
        self, logits: Tensor, positions: Sequence[SamplingPosition], masks: Mapping[int, Mask]
    ) -> list[TokenResult]:
        rows = self._vocabulary_logits(logits)
        results = [TokenResult(*choice) for choice in self._choose(rows, positions, masks)]
        for index, position in enumerate(positions):
            if top_n := position.slot.top_n_tokens:
                chosen = results[index]
                results[index] = _token_result(rows[index], chosen.token_id, chosen[:2], top_n)
        return results

    def _sample_drafts(
        self, logits: Tensor, positions: Sequence[SamplingPosition]
    ) -> list[tuple[int, float]]:
        rows = logits.numpy()[:, : self.vocabulary.size]
        if missing := self.vocabulary.size - rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, missing)), constant_values=-np.inf)
        self._processors.ban_unused_ids(rows)
        return self._choose(rows, positions, {})

    def _choose(
        self, rows: Logits, positions: Sequence[SamplingPosition], masks: Mapping[int, Mask]
    ) -> list[tuple[int, float]]:
        self._processors.apply(rows, positions, masks)
        params = [slot.sampler.params_at(position) for slot, position, _ in positions]
        return self._backend.sample(rows, params)

    def _fetch(self, results: list[list[TokenResult]]) -> Callable[[], list[list[TokenResult]]]:
        return lambda: results

    def _vocabulary_logits(self, logits: Tensor) -> Logits:
        viewed, rows = self._view
        # A replay returns one tensor for each number of rows, so most steps skip this torch call.
        if logits is not viewed:
            rows = logits.numpy()[:, : self.vocabulary.size]
            self._view = logits, rows
        self._processors.ban_unused_ids(rows)
        return rows


def _token_result(row: Logits, token_id: int, known: tuple[int, float], top_n: int) -> TokenResult:
    """Derives log-probabilities from one `known` (id, logprob), so that all share its softmax."""
    known_id, known_logprob = known
    if math.isnan(known_logprob):
        return TokenResult(token_id, math.nan)
    top_ids = _top_n_ids(row, top_n) if top_n else []
    logprob, *top_logprobs = (row[[token_id, *top_ids]] - row[known_id] + known_logprob).tolist()
    return TokenResult(token_id, logprob, top_ids, top_logprobs)


def _top_n_ids(row: Logits, count: int) -> list[int]:
    """Up to `count` ids with finite logits, highest first, and lowest id first among ties."""
    # At least `count` logits reach the `count`-th highest chunk maximum, so only those are sorted.
    peaks = np.sort(np.maximum.reduceat(row, np.arange(0, len(row), _TOP_N_CHUNK)))
    least = peaks[-count] if count <= len(peaks) else -math.inf
    ids = np.flatnonzero(row >= max(least, -LARGEST_LOGIT))
    best: list[int] = ids[np.argsort(-row[ids], kind="stable")[:count]].tolist()
    return best
