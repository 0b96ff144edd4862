"""The course of a step, which is the same wherever its logits are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor

from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.specs import Batch
from text_generation_server.pb.shard_pb2 import Masks, StepRequest, StepResponse, WarmupRequest
from text_generation_server.runner.model import Model
from text_generation_server.runner.report import Outcome, report_picks, report_prompt
from text_generation_server.runner.slots import Pick, Row, Slot, Slots
from text_generation_server.runner.vocabulary import Mask, Vocabulary
from text_generation_server.utils.errors import UserError

PendingStep = Callable[[], StepResponse]
"""Waits for a step. Any thread may call these, once each and in the order of their steps."""

Result = TypeVar("Result")
"""The outcomes of one forward pass, in whatever form they have until they are fetched."""


class BaseRunner(ABC, Generic[Result]):
    num_blocks: int
    max_idle_blocks: int | None = None
    scoring_tokens: int
    """A prompt is scored in passes of this many tokens, since each needs a row of logits."""
    _forward: BatchOperation

    def __init__(self, model: Model, limits: WarmupRequest) -> None:
        self.vocabulary = Vocabulary(model.vocab_size, limits)
        self._num_adapters = len(model.adapters)

    def step(
        self, slots: Slots, request: StepRequest, read_masks: Callable[[], Masks] = Masks
    ) -> StepResponse:
        return self.launch(slots, request, read_masks)()

    def launch(
        self, slots: Slots, request: StepRequest, read_masks: Callable[[], Masks] = Masks
    ) -> PendingStep:
        """Starts all of a step's work. `read_masks` is called as late as can be, if it has any."""
        if request.draft_tokens and max(request.draft_tokens) >= self.vocabulary.size:
            raise ValueError(f"the guess {max(request.draft_tokens)} is not in the vocabulary")
        for admission in request.admissions:
            if admission.adapter > self._num_adapters:
                raise ValueError(f"adapter {admission.adapter} is not loaded")
        response = StepResponse()
        self._begin(request, slots.update(request, self.vocabulary.size, response))

        results: list[Result] = []
        scored, batch, picks = [], Batch([], [], []), []
        for row in slots.rows(request):
            if row.start < (stop := min(row.stop, row.slot.scored_positions)):
                first = len(results)
                results += self._score_prompt(row.slot, row.start, stop)
                scored.append((row.slot, slice(first, len(results))))
                row = row._replace(start=stop)
            if row.start < row.stop:
                picks += _add_row(batch, row)
        logits = self._forward(batch) if batch.spans else None
        masks: dict[int, Mask] = {}
        if request.awaits_masks:
            received = read_masks()
            masks = self.vocabulary.masks_by_slot(received)
            if logits is not None and received.late_slots:
                logits, picks = _without_slots(set(received.late_slots), logits, picks)
        if masks and any(pick.assumed and pick.slot.number in masks for pick in picks):
            raise ValueError("a slot has both a mask and draft tokens")
        if logits is not None and picks:
            results.append(self._sample(logits, picks, masks))
        fetch = self._fetch(results)

        def collect() -> StepResponse:
            passes = fetch()
            for slot, own in scored:
                report_prompt(slot, list(chain(*passes[own])), response)
            if picks:
                report_picks(picks, passes[-1], masks, self.vocabulary, response)
            return response

        return collect

    def try_one_token(self) -> None:
        """The smallest real step. A model that cannot generate must fail before the port opens."""
        step = StepRequest(slots=[0], starts=[0], lengths=[1], new_block_counts=[1], new_blocks=[0])
        step.admissions.add(slot=0, token_ids=[0], prompt_length=1)
        self.rehearse(step)

    def rehearse(self, step: StepRequest, read_masks: Callable[[], Masks] = Masks) -> None:
        for failure in self.step(Slots(), step, read_masks).failures:
            raise UserError(failure.message)

    def _score_prompt(self, slot: Slot, first: int, end: int) -> Iterator[Result]:
        for start in range(first, end, self.scoring_tokens):
            stop = min(start + self.scoring_tokens, end)
            spans, outputs = [slot.span(start, stop)], list(range(stop - start))
            logits = self._forward(Batch(slot.token_ids[start:stop], spans, outputs))
            targets = slot.token_ids[start + 1 : stop + 1]
            yield self._score(logits, targets, slot.prompt_top_n_tokens)

    def _begin(self, request: StepRequest, admitted: Sequence[Slot]) -> None:
        """Comes before anything of the step is computed."""

    @abstractmethod
    def _score(self, logits: Tensor, targets: list[int], top_n: int) -> Result:
        """Each row's unprocessed outcome for its target. The next pass overwrites `logits`."""

    @abstractmethod
    def _sample(self, logits: Tensor, picks: Sequence[Pick], masks: Mapping[int, Mask]) -> Result:
        """Applies the logit processors in the order of `Sampling`, and draws."""

    @abstractmethod
    def _fetch(self, results: list[Result]) -> Callable[[], list[list[Outcome]]]:
        """What waits for the step's work, and then has the outcomes on the host."""


def _without_slots(slots: set[int], logits: Tensor, picks: list[Pick]) -> tuple[Tensor, list[Pick]]:
    """Drops the slots' picks and their rows of logits. Slicing needs no upload to a device."""
    kept = [row for row, pick in enumerate(picks) if pick.slot.number not in slots]
    rows = [logits[row : row + 1] for row in kept]
    return torch.cat(rows or [logits[:0]]), [picks[row] for row in kept]


def _add_row(batch: Batch, row: Row) -> list[Pick]:
    """Every pick of a row is sampled at once, each as if the guesses before it were right."""
    slot, start, stop, draft_tokens = row
    samples = stop == len(slot.token_ids)
    if start < stop - samples and min(slot.token_ids[start : stop - samples]) < 0:
        raise ValueError(f"slot {slot.number} was scheduled before its latest token")
    batch.token_ids.extend(slot.token_ids[start:stop] + draft_tokens)
    batch.spans.append(slot.span(start, stop + len(draft_tokens)))
    if not samples:
        return []
    count, end = 1 + len(draft_tokens), len(batch.token_ids)
    batch.logits_indices.extend(range(end - count, end))
    return [Pick(slot, stop + index, draft_tokens[:index]) for index in range(count)]
