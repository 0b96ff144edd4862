"""Steps on a device: each is queued whole, and its response is collected later.

A sampled token stays on the device, where it feeds the next step and the penalties, so that step
can be queued while this one is still running.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice, starmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from text_generation_server.backends.device import DeviceBackend, Feed, latest_token
from text_generation_server.pb.shard_pb2 import StepRequest, WarmupRequest
from text_generation_server.runner.base import BaseRunner
from text_generation_server.runner.model import Model
from text_generation_server.runner.penalties import Penalties
from text_generation_server.runner.report import Outcome
from text_generation_server.runner.slots import Pick, Slot
from text_generation_server.runner.vocabulary import MASK_BIASES, Mask

_Columns = list[Tensor]
"""The fields of `Outcome`, each with a row for each row of logits. The last two are optional."""


class QueuedRunner(BaseRunner[_Columns]):
    scoring_tokens = 256

    def __init__(
        self, model: Model, backend: DeviceBackend, limits: WarmupRequest, num_blocks: int
    ) -> None:
        super().__init__(model, limits)
        self._backend, self._device = backend, backend.device
        self.num_blocks = num_blocks
        self._unused_ids = self._upload(self.vocabulary.unused_ids)
        self._mask_biases = self._upload(MASK_BIASES)
        self._penalties = Penalties(self._device, limits.num_slots, self.vocabulary.size)
        self._latest_tokens = self._device.upload(torch.zeros(limits.num_slots, dtype=torch.int32))
        # Waits for `_latest_tokens` as they were after the last step with a watermark.
        self._fetch_latest_tokens: Callable[[], list[Tensor]] = list
        self.max_context = min(model.max_positions, limits.max_cache_tokens)
        caches = model.caches.allocate(num_blocks)
        feed = Feed(self._latest_tokens, self.max_context)
        self._forward = backend.compile_fed(partial(model.forward, caches), feed)

    def _begin(self, request: StepRequest, admitted: Sequence[Slot]) -> None:
        # On a device, a stray index would overwrite other memory or end the process.
        if max(request.new_blocks, default=0) >= self.num_blocks:
            raise ValueError(f"block {max(request.new_blocks)} is not in the cache")
        for slot in admitted:
            if slot.number >= len(self._latest_tokens):
                raise ValueError(f"there are only {len(self._latest_tokens)} slots")
            self._penalties.admit(slot)

    def _score(self, logits: Tensor, targets: list[int], top_n: int) -> _Columns:
        logprobs, ids = self._usable(logits).log_softmax(dim=1), self._upload(np.array(targets))
        columns = [ids, logprobs.gather(1, ids[:, None])[:, 0]]
        if top_n:
            top_logprobs, top_ids = logprobs.topk(min(top_n, self.vocabulary.size))
            columns += top_ids, top_logprobs
        return columns

    def _sample(self, logits: Tensor, picks: Sequence[Pick], masks: Mapping[int, Mask]) -> _Columns:
        logits = self._usable(logits)
        self._add_biases(logits, picks)
        self._add_watermarks(logits, picks)
        self._penalties.apply(logits, picks)
        self._add_masks(logits, picks, masks)
        draws = [slot.sampler.draw(position) for slot, position, _ in picks]
        ids, logprobs = self._backend.queue_sample(logits, draws)
        # A row that is no distribution feeds the next step too, before the host hears of it.
        ids = ids.clamp(0, self.vocabulary.size - 1).long()
        self._feed(picks, ids)

        columns = [ids, logprobs]
        if top_n := max(pick.slot.top_n_tokens for pick in picks):
            top_logits, top_ids = logits.topk(min(top_n, self.vocabulary.size))
            # From the chosen token's, so that all share its normalizer to the bit.
            columns += top_ids, top_logits - logits.gather(1, ids[:, None]) + logprobs[:, None]
        return columns

    def _fetch(self, results: list[_Columns]) -> Callable[[], list[list[Outcome]]]:
        wait = self._device.download([column for columns in results for column in columns])

        def fetch() -> list[list[Outcome]]:
            lists = (copy.tolist() for copy in wait())
            tables = (zip(*islice(lists, len(columns)), strict=True) for columns in results)
            return [list(starmap(Outcome, table)) for table in tables]

        return fetch

    def _feed(self, picks: Sequence[Pick], ids: Tensor) -> None:
        """Keeps each slot's first token. After guesses, its next row waits for the host anyway."""
        rows = [row for row, pick in enumerate(picks) if not pick.assumed]
        slots = [picks[row].slot for row in rows]
        firsts, numbers = self._upload(np.array([rows, [slot.number for slot in slots]]))
        self._latest_tokens.index_copy_(0, numbers, ids.index_select(0, firsts).int())
        self._penalties.observe(slots, self._latest_tokens)
        for slot in slots:
            slot.token_ids.append(latest_token(slot.number))
        if any(slot.sampler.watermark for slot in slots):
            self._fetch_latest_tokens = self._device.download([self._latest_tokens])

    def _add_biases(self, logits: Tensor, picks: Sequence[Pick]) -> None:
        samplers = [pick.slot.sampler for pick in picks]
        counts = [len(sampler.biased_ids) for sampler in samplers]
        if any(counts):
            rows = self._upload(np.repeat(np.arange(len(picks)), counts))
            ids = self._upload(np.concatenate([sampler.biased_ids for sampler in samplers]))
            logits[rows, ids] += self._upload(np.concatenate([s.biases for s in samplers]))

    def _add_watermarks(self, logits: Tensor, picks: Sequence[Pick]) -> None:
        for row, pick in enumerate(picks):
            if watermark := pick.slot.sampler.watermark:
                if (previous := pick.previous_token) < 0:
                    # This step's pass is queued, so the device is busy while the host waits.
                    previous = int(self._fetch_latest_tokens()[0][pick.slot.number])
                bias = watermark.bias(previous, self.vocabulary.head_size, self._device.place)
                logits[row].add_(bias[: self.vocabulary.size])

    def _add_masks(self, logits: Tensor, picks: Sequence[Pick], masks: Mapping[int, Mask]) -> None:
        if rows := [row for row, pick in enumerate(picks) if pick.slot.number in masks]:
            packed = self._upload(np.stack([masks[picks[row].slot.number] for row in rows]))
            biases = self._mask_biases[packed.int()].flatten(1)[:, : self.vocabulary.size]
            logits.index_add_(0, self._device.upload_indices(rows), biases)

    def _usable(self, logits: Tensor) -> Tensor:
        logits = logits[:, : self.vocabulary.size]
        if len(self._unused_ids):
            logits.index_fill_(1, self._unused_ids, -math.inf)
        return logits

    def _upload(self, array: NDArray[np.generic]) -> Tensor:
        return self._device.upload(torch.from_numpy(array))
