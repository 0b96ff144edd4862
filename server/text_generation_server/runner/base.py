"""Step logic shared by the CPU and GPU runners."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor

from text_generation_server.backends.base import BatchOperation
from text_generation_server.backends.cache import Cache, CacheSizes
from text_generation_server.backends.specs import Batch
from text_generation_server.pb.shard_pb2 import Masks, StepRequest, StepResponse, WarmupRequest
from text_generation_server.runner.embedded import EmbeddedInputs
from text_generation_server.runner.logit_processors import LogitProcessors
from text_generation_server.runner.model import Model, ServedModel
from text_generation_server.runner.proposers.drafter import Drafter
from text_generation_server.runner.report import TokenResult, report_prompt, report_samples
from text_generation_server.runner.slots import SamplingPosition, ScheduledRow, Slot, Slots
from text_generation_server.runner.vocabulary import Mask, Vocabulary
from text_generation_server.utils.errors import UserError

PendingStep = Callable[[], StepResponse]
"""Waits for a launched step's response. Any thread may call it, once and in launch order."""

PassResult = TypeVar("PassResult")
"""One forward pass's `TokenResult`s, in the runner's own form until they are fetched."""


class ModelRunner(ABC, Generic[PassResult]):
    idle_bytes: int | None = None
    """How much of the caches the prefix cache may fill, where memory is taken only once written."""
    scoring_tokens: int
    """Prompt log-probabilities are computed this many tokens at a time, to bound the logits."""
    caches: Mapping[str, Cache]
    _forward: BatchOperation
    _processors: LogitProcessors
    _drafter: Drafter | None = None
    """Only a runner whose results are ready at once can have one."""

    def __init__(self, model: ServedModel, limits: WarmupRequest, sizes: CacheSizes) -> None:
        self._model = model
        self.vocabulary = Vocabulary(model.vocab_size, limits)
        self._num_loras = len(model.adapters)
        self.sizes = sizes
        self.is_recurrent = bool(model.caches.states)
        self.num_slots = limits.num_slots
        if self.is_recurrent:
            self.num_slots = min(self.num_slots, sizes.num_states)

    def stream(
        self, requests: Iterable[StepRequest], launch: Callable[[StepRequest], PendingStep]
    ) -> Iterator[StepResponse]:
        """Answers each request in order. `launch` must call this runner's `launch`."""
        return (launch(request)() for request in requests)

    def step(
        self, slots: Slots, request: StepRequest, read_masks: Callable[[], Masks] = Masks
    ) -> StepResponse:
        return self.launch(slots, request, read_masks)()

    def launch(
        self, slots: Slots, request: StepRequest, read_masks: Callable[[], Masks] = Masks
    ) -> PendingStep:
        """Starts all of a step's work. Grammar masks are read only after the forward pass."""
        self._validate(request)
        response = StepResponse()
        for slot in slots.update(request, self.vocabulary.size, self.is_recurrent, response):
            self._processors.penalties.admit(slot)

        results: list[PassResult] = []
        scored, batch, batch_slots, positions = [], Batch([], [], []), [], []
        for row in self._rows(slots, request, response):
            if row.start < (stop := min(row.stop, row.slot.scored_positions)):
                first = len(results)
                results += self._score_prompt(row.slot, row.start, stop)
                scored.append((row.slot, slice(first, len(results))))
                row = row._replace(start=stop)
            if row.start < row.stop:
                positions += _add_row(batch, row)
                batch_slots.append(row.slot)
        logits = self._run(batch, batch_slots, request) if batch.spans else None
        masks: dict[int, Mask] = {}
        if request.awaits_masks:
            received = read_masks()
            masks = self.vocabulary.masks_by_slot(received)
            if logits is not None and received.late_slots:
                logits, positions = _without_slots(set(received.late_slots), logits, positions)
        if masks and any(each.draft_tokens and each.slot.number in masks for each in positions):
            raise ValueError("a slot has both a mask and draft tokens")
        if logits is not None and positions:
            results.append(self._sample(logits, positions, masks))
        fetch = self._fetch(results)

        def collect() -> StepResponse:
            passes = fetch()
            for slot, own in scored:
                report_prompt(slot, list(chain(*passes[own])), response)
            if positions:
                report_samples(positions, passes[-1], masks, self.vocabulary, response)
            return response

        if self._drafter is None or not batch.spans:
            return collect
        collect()
        self._drafter.proposer.observe(batch, batch_slots)
        return lambda: response

    def dummy_run_one_token(self) -> None:
        """Runs the smallest step, so that a model that cannot generate fails at start-up."""
        step = StepRequest(slots=[0], starts=[0], lengths=[1], new_block_counts=[1], new_blocks=[0])
        step.admissions.add(slot=0, token_ids=[0], prompt_length=1)
        if self.sizes.num_window_blocks:
            step.new_window_block_counts.append(1)
            step.new_window_blocks.append(0)
        self.dummy_run(step)

    def dummy_run(self, step: StepRequest, read_masks: Callable[[], Masks] = Masks) -> None:
        for failure in self.step(Slots(), step, read_masks).failures:
            raise UserError(failure.message)

    def _run(self, batch: Batch, slots: list[Slot], request: StepRequest) -> Tensor:
        if any(slot.embedded_runs for slot in slots):
            inputs, forward = self._embedded_pass
            if staged := inputs.stage(batch, slots, request.embeddings):
                return forward(staged)
        return self._forward(batch)

    @cached_property
    def _embedded_pass(self) -> tuple[EmbeddedInputs, BatchOperation]:
        """It is compiled at its first use, which on most servers never comes."""
        if not isinstance(model := self._model, Model):
            raise ValueError("the step has embeddings, but the model takes none")
        inputs = model.embedded_inputs()
        return inputs, self._compile(partial(model.forward_embedded, self.caches, inputs))

    def _rows(
        self, slots: Slots, request: StepRequest, response: StepResponse
    ) -> list[ScheduledRow]:
        """The step's rows, with the draft tokens that its proposals give."""
        rows = list(slots.rows(request))
        if not request.proposals:
            return rows
        if self._drafter is None:
            raise ValueError("the step has proposals, but there is no proposer")
        drafts = self._drafter.draft(request.proposals, slots, response)
        return [
            row._replace(draft_tokens=drafts.get(row.slot.number) or row.draft_tokens)
            for row in rows
        ]

    def _score_prompt(self, slot: Slot, first: int, end: int) -> Iterator[PassResult]:
        for start in range(first, end, self.scoring_tokens):
            stop = min(start + self.scoring_tokens, end)
            spans, logits_indices = [slot.span(start, stop)], list(range(stop - start))
            logits = self._forward(
                batch := Batch(slot.token_ids[start:stop], spans, logits_indices)
            )
            targets = slot.token_ids[start + 1 : stop + 1]
            yield self._score(logits, targets, slot.prompt_top_n_tokens)
            if self._drafter:
                self._drafter.proposer.observe(batch, [slot])

    def _validate(self, request: StepRequest) -> None:
        """Raises if the step names something that this runner does not have."""
        if request.draft_tokens and (largest := max(request.draft_tokens)) >= self.vocabulary.size:
            raise ValueError(f"draft token {largest} is not in the vocabulary")
        for admission in request.admissions:
            if admission.adapter > self._num_loras:
                raise ValueError(f"adapter {admission.adapter} is not loaded")
            if admission.slot >= self.num_slots:
                raise ValueError(f"there are only {self.num_slots} slots")
        window_rows = len(request.slots) if self.sizes.num_window_blocks else 0
        if len(request.new_window_block_counts) != window_rows:
            raise ValueError(f"the step should have window blocks for {window_rows} rows")
        for checkpoint in (*request.restores, *request.saves):
            if checkpoint.state >= self.sizes.num_states:
                raise ValueError(f"state {checkpoint.state} is not in the cache")
        proposed = [len(proposal.min_chance_to_draft) for proposal in request.proposals]
        if self.is_recurrent and max([0, *request.draft_counts, *proposed]) > self.sizes.ring_size:
            raise ValueError(f"a row has more than {self.sizes.ring_size} draft tokens")

    @abstractmethod
    def _compile(self, forward: BatchOperation) -> BatchOperation:
        """Prepares a pass that reads from the host, and leaves the caches as they are."""

    @abstractmethod
    def _score(self, logits: Tensor, targets: list[int], top_n: int) -> PassResult:
        """Each target's unprocessed log-probability. The next pass overwrites `logits`."""

    @abstractmethod
    def _sample(
        self, logits: Tensor, positions: Sequence[SamplingPosition], masks: Mapping[int, Mask]
    ) -> PassResult:
        """Applies the logit processors, and samples one token from each row."""

    @abstractmethod
    def _fetch(self, results: list[PassResult]) -> Callable[[], list[list[TokenResult]]]:
        """Returns a function that waits for the passes and gives their results on the host."""


def _without_slots(
    slots: set[int], logits: Tensor, positions: list[SamplingPosition]
) -> tuple[Tensor, list[SamplingPosition]]:
    """Drops the slots' rows of logits. Slicing, unlike indexing, needs no upload to a GPU."""
    kept = [row for row, position in enumerate(positions) if position.slot.number not in slots]
    rows = [logits[row : row + 1] for row in kept]
    return torch.cat(rows or [logits[:0]]), [positions[row] for row in kept]


def _add_row(batch: Batch, row: ScheduledRow) -> list[SamplingPosition]:
    """Returns where the row samples: after its last token, and after each draft token."""
    slot, start, stop, draft_tokens = row
    samples = stop == len(slot.token_ids)
    if start < stop - samples and min(slot.token_ids[start : stop - samples]) < 0:
        raise ValueError(f"slot {slot.number} was scheduled before its latest token")
    batch.token_ids.extend(slot.token_ids[start:stop] + draft_tokens)
    tentative = len(draft_tokens) or int(samples and slot.masked)
    batch.spans.append(slot.span(start, stop + len(draft_tokens), tentative))
    if not samples:
        return []
    count, end = 1 + len(draft_tokens), len(batch.token_ids)
    batch.logits_indices.extend(range(end - count, end))
    return [SamplingPosition(slot, stop + index, draft_tokens[:index]) for index in range(count)]
