"""The GPU runner. It queues a whole step on the device, and collects the response later.

A sampled token stays on the device, where it feeds the next step and the penalties. So the next
step can be queued while this one is still running.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, starmap

import numpy as np
import torch
from torch import Tensor

from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.cache import CacheSizes
from text_generation_server.backends.device import DeviceBackend, token_placeholder
from text_generation_server.pb.shard_pb2 import StepRequest, StepResponse, WarmupRequest
from text_generation_server.runner.arrays import DeviceArrays
from text_generation_server.runner.base import ModelRunner, PendingStep
from text_generation_server.runner.logit_processors import LogitProcessors
from text_generation_server.runner.model import ServedModel
from text_generation_server.runner.overlap import overlapped
from text_generation_server.runner.penalties import DevicePenalties
from text_generation_server.runner.report import TokenResult
from text_generation_server.runner.slots import SamplingPosition
from text_generation_server.runner.vocabulary import Mask

_Columns = list[Tensor]
"""The fields of `TokenResult` as tensors, one row per row of logits. Top-n is optional."""


class GpuModelRunner(ModelRunner[_Columns]):
    scoring_tokens = 256

    def __init__(
        self, model: ServedModel, backend: DeviceBackend, limits: WarmupRequest, sizes: CacheSizes
    ) -> None:
        super().__init__(model, limits, sizes)
        arrays = DeviceArrays(backend.device)
        self._penalties = DevicePenalties(backend.device, limits.num_slots, self.vocabulary.size)
        self._processors = LogitProcessors(self.vocabulary, arrays, self._penalties)
        self._backend, self._device, self._upload = backend, backend.device, arrays.upload
        self.max_context = min(model.max_positions, limits.max_cache_tokens)
        self._latest_tokens = self._device.upload(torch.zeros(limits.num_slots, dtype=torch.int32))
        # This waits for a host copy of `_latest_tokens`, made after the last watermarked step.
        self._fetch_latest_tokens: Callable[[], list[Tensor]] = list
        self.caches = model.caches.allocate(*sizes)
        forward = model.bind_caches(self.caches)
        self._forward = backend.compile_steps(forward, self._latest_tokens, self.max_context)

    def stream(
        self, requests: Iterable[StepRequest], launch: Callable[[StepRequest], PendingStep]
    ) -> Iterator[StepResponse]:
        return overlapped(requests, launch)

    def _validate(self, request: StepRequest) -> None:
        super()._validate(request)
        # On a GPU, an index out of bounds would overwrite other memory or end the process.
        if max(request.new_blocks, default=0) >= self.sizes.num_blocks:
            raise ValueError(f"block {max(request.new_blocks)} is not in the cache")
        if max(request.new_window_blocks, default=-1) >= self.sizes.num_window_blocks:
            raise ValueError(f"window block {max(request.new_window_blocks)} is not in the cache")

    def _compile(self, forward: BatchOperation) -> BatchOperation:
        return self._backend.eager_steps(forward, self._latest_tokens)

    def _score(self, logits: Tensor, targets: list[int], top_n: int) -> _Columns:
        logprobs, ids = (
            self._vocabulary_logits(logits).log_softmax(dim=1),
            self._upload(np.array(targets)),
        )
        columns = [ids, logprobs.gather(1, ids[:, None])[:, 0]]
        if top_n:
            top_logprobs, top_ids = logprobs.topk(min(top_n, self.vocabulary.size))
            columns += top_ids, top_logprobs
        return columns

    def _sample(
        self, logits: Tensor, positions: Sequence[SamplingPosition], masks: Mapping[int, Mask]
    ) -> _Columns:
        logits = self._vocabulary_logits(logits)
        self._processors.apply(logits, positions, masks, self._previous_token)
        params = [slot.sampler.params_at(position) for slot, position, _ in positions]
        ids, logprobs = self._backend.sample_on_device(logits, params)
        # A row of NaNs also feeds the next step before the host sees it, so its id must be valid.
        ids = ids.clamp(0, self.vocabulary.size - 1).long()
        self._keep_latest_tokens(positions, ids)

        columns = [ids, logprobs]
        if top_n := max(each.slot.top_n_tokens for each in positions):
            top_logits, top_ids = logits.topk(min(top_n, self.vocabulary.size))
            # These derive from the sampled token's logprob, so that all share its softmax.
            columns += top_ids, top_logits - logits.gather(1, ids[:, None]) + logprobs[:, None]
        return columns

    def _fetch(self, results: list[_Columns]) -> Callable[[], list[list[TokenResult]]]:
        wait = self._device.download([column for columns in results for column in columns])

        def fetch() -> list[list[TokenResult]]:
            lists = (copy.tolist() for copy in wait())
            tables = (zip(*islice(lists, len(columns)), strict=True) for columns in results)
            return [list(starmap(TokenResult, table)) for table in tables]

        return fetch

    def _keep_latest_tokens(self, positions: Sequence[SamplingPosition], ids: Tensor) -> None:
        """Keeps each slot's first sample. After draft tokens, the router waits for the host."""
        rows = [row for row, each in enumerate(positions) if not each.draft_tokens]
        slots = [positions[row].slot for row in rows]
        firsts, numbers = self._upload(np.array([rows, [slot.number for slot in slots]]))
        self._latest_tokens.index_copy_(0, numbers, ids.index_select(0, firsts).int())
        self._penalties.count_latest_tokens(slots, self._latest_tokens)
        for slot in slots:
            slot.token_ids.append(token_placeholder(slot.number))
        if any(slot.sampler.watermark for slot in slots):
            self._fetch_latest_tokens = self._device.download([self._latest_tokens])

    def _previous_token(self, position: SamplingPosition) -> int:
        if (token_id := position.previous_token()) >= 0:
            return token_id
        # This step's forward pass is already queued, so the GPU stays busy while the host waits.
        return int(self._fetch_latest_tokens()[0][position.slot.number])

    def _vocabulary_logits(self, logits: Tensor) -> Tensor:
        self._processors.ban_unused_ids(logits := logits[:, : self.vocabulary.size])
        return logits
