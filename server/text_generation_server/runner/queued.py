"""Steps on a device: each is queued whole, and its response is collected later.

The host never needs a sampled token. It stays on the device, where it feeds the next step and
the penalties, so that step can be queued while this one is still running.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.base import Batch, Span
from text_generation_server.backends.device import DeviceBackend, Feed, latest_token
from text_generation_server.models.decoder import Decoder
from text_generation_server.pb.shard_pb2 import StepRequest, StepResponse, WarmupRequest
from text_generation_server.runner.penalties import Penalties
from text_generation_server.runner.sampling import NOT_FINITE
from text_generation_server.runner.slots import Row, Slot, Slots

# A prompt is scored in passes of this many tokens, since each needs a row of logits.
SCORING_TOKENS = 256

PendingStep = Callable[[], StepResponse]
"""Waits for a step. Any thread may call these, once each and in the order of their steps."""


class _Result(NamedTuple):
    """Tensors on the device, and what adds their copies on the host to the response."""

    tensors: list[Tensor]
    report: Callable[..., None]


class QueuedRunner:
    def __init__(
        self, model: Decoder, backend: DeviceBackend, limits: WarmupRequest, num_blocks: int
    ) -> None:
        self._backend, self._device = backend, backend.device
        self.num_blocks = num_blocks
        # Ids that only the head has, or only the tokenizer, can be neither read nor sampled.
        self._num_token_ids = min(limits.num_token_ids, model.vocab_size)
        unused = [i for i in limits.unused_token_ids if i < self._num_token_ids]
        self._unused_ids = self._device.upload_indices(unused)
        self._penalties = Penalties(self._device, limits.num_slots, self._num_token_ids)
        self._latest_tokens = self._device.upload(torch.zeros(limits.num_slots, dtype=torch.int32))
        self.max_context = min(model.max_positions, limits.max_cache_tokens)
        attentions = [backend.attention(block.attention, num_blocks) for block in model.blocks]
        feed = Feed(self._latest_tokens, self.max_context)
        self._forward = backend.compile_fed(partial(model.forward, attentions), feed)

    def step(self, slots: Slots, request: StepRequest) -> StepResponse:
        return self.launch(slots, request)()

    def launch(self, slots: Slots, request: StepRequest) -> PendingStep:
        """Queues all of a step's work, and waits for none of it."""
        self._require_in_range(request)
        response = StepResponse()
        for slot in slots.update(request, self._num_token_ids, response):
            self._penalties.admit(slot)

        results, rows = [], []
        for slot, start, stop in slots.rows(request):
            if start < (scored := min(stop, slot.scored_positions)):
                results.append(self._score_prompt(Row(slot, start, scored)))
                start = scored
            if start < stop:
                rows.append(Row(slot, start, stop))
        if rows:
            results += self._generate(rows)
        wait = self._device.download([tensor for result in results for tensor in result.tensors])

        def collect() -> StepResponse:
            copies = iter(wait())
            for tensors, report in results:
                report(response, *(next(copies).tolist() for _ in tensors))
            return response

        return collect

    def _require_in_range(self, request: StepRequest) -> None:
        """On a device, a stray index would overwrite other memory or end the process."""
        if max(request.new_blocks, default=0) >= self.num_blocks:
            raise ValueError(f"block {max(request.new_blocks)} is not in the cache")
        if any(admission.slot >= len(self._latest_tokens) for admission in request.admissions):
            raise ValueError(f"there are only {len(self._latest_tokens)} slots")

    def _generate(self, rows: Sequence[Row]) -> Iterator[_Result]:
        batch, sampling = Batch([], [], []), []
        for slot, start, stop in rows:
            samples = stop == len(slot.token_ids)
            token_ids = slot.token_ids[start:stop]
            if min(token_ids[: len(token_ids) - samples], default=0) < 0:
                raise ValueError(f"slot {slot.number} was scheduled before its latest token")
            batch.token_ids.extend(token_ids)
            batch.spans.append(Span(start, stop, slot.blocks))
            if samples:
                batch.output_rows.append(len(batch.token_ids) - 1)
                sampling.append(slot)
        logits = self._logits(batch)
        if not sampling:
            return

        penalized = self._penalties.apply(logits, sampling)
        draws = [slot.sampler.draw(len(slot.token_ids)) for slot in sampling]
        ids, logprobs = self._backend.queue_sample(logits, draws)
        # A row that is no distribution feeds the next step too, before the host hears of it.
        ids = ids.clamp(0, self._num_token_ids - 1).long()
        numbers = self._device.upload_indices([slot.number for slot in sampling])
        self._latest_tokens.index_copy_(0, numbers, ids.int())
        if penalized is not None:
            self._penalties.observe(penalized, ids)
        for slot in sampling:
            slot.token_ids.append(latest_token(slot.number))

        yield _Result([ids, logprobs], partial(_report_tokens, sampling))
        if any(slot.top_n_tokens for slot in sampling):
            yield self._likeliest(logits, sampling, ids, logprobs)

    def _likeliest(
        self, logits: Tensor, slots: Sequence[Slot], chosen: Tensor, logprobs: Tensor
    ) -> _Result:
        asking = [row for row, slot in enumerate(slots) if slot.top_n_tokens]
        rows = self._device.upload_indices(asking)
        count = min(max(slot.top_n_tokens for slot in slots), self._num_token_ids)
        values, ids = logits.index_select(0, rows).topk(count)
        # From the chosen token's, so that all share its normalizer to the bit.
        values -= logits.gather(1, chosen[:, None]).index_select(0, rows)
        values += logprobs.index_select(0, rows)[:, None]
        return _Result([ids, values], partial(_report_likeliest, [slots[row] for row in asking]))

    def _score_prompt(self, row: Row) -> _Result:
        slot, parts = row.slot, []
        for start in range(row.start, row.stop, SCORING_TOKENS):
            stop = min(start + SCORING_TOKENS, row.stop)
            spans, outputs = [Span(start, stop, slot.blocks)], list(range(stop - start))
            logits = self._logits(Batch(slot.token_ids[start:stop], spans, outputs))
            targets = self._device.upload_indices(slot.token_ids[start + 1 : stop + 1])
            parts.append(logits.log_softmax(dim=1).gather(1, targets[:, None]))
        return _Result([torch.cat(parts).flatten()], partial(_report_prompt, slot))

    def _logits(self, batch: Batch) -> Tensor:
        logits = self._forward(batch)[:, : self._num_token_ids]
        if len(self._unused_ids):
            logits.index_fill_(1, self._unused_ids, -math.inf)
        return logits


# A slot's failure is found after its next step may have been queued. So these leave out failed
# slots, and the responses are as if that step had skipped them.


def _report_tokens(
    slots: Sequence[Slot], response: StepResponse, token_ids: list[int], logprobs: list[float]
) -> None:
    for slot, token_id, logprob in zip(slots, token_ids, logprobs, strict=True):
        if slot.failed:
            continue
        if math.isnan(logprob):
            slot.fail(NOT_FINITE, response)
        else:
            response.slots.append(slot.number)
            response.token_ids.append(token_id)
            response.logprobs.append(logprob)


def _report_likeliest(
    slots: Sequence[Slot],
    response: StepResponse,
    token_ids: list[list[int]],
    logprobs: list[list[float]],
) -> None:
    for slot, ids, values in zip(slots, token_ids, logprobs, strict=True):
        if not slot.failed:
            kept = [value for value in values[: slot.top_n_tokens] if value > -math.inf]
            response.top_tokens.add(slot=slot.number, token_ids=ids[: len(kept)], logprobs=kept)


def _report_prompt(slot: Slot, response: StepResponse, logprobs: list[float]) -> None:
    if slot.failed:
        return
    if any(map(math.isnan, logprobs)):
        slot.fail(NOT_FINITE, response)
    else:
        response.prompt_logprobs.add(slot=slot.number, logprobs=logprobs)
