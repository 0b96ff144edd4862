"""The requests that the router has admitted to this shard."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from text_generation_server.backends.specs import Span
from text_generation_server.pb.shard_pb2 import Admission, StepRequest, StepResponse
from text_generation_server.runner.recurrent import RecurrentState
from text_generation_server.runner.sampling import Sampler


class Slot:
    def __init__(self, admission: Admission, is_recurrent: bool = False) -> None:
        self.number = admission.slot
        self.lora_id = admission.adapter
        self.token_ids = list(admission.token_ids)
        self.prompt_length = admission.prompt_length
        self.embedded_runs = list(admission.embedded_runs)
        self.block_table: list[int] = []
        self.window_table: list[int] = []
        self.state = RecurrentState(admission.slot) if is_recurrent else None
        self.masked = admission.masked
        self.top_n_tokens = admission.top_n_tokens
        self.prompt_top_n_tokens = admission.prompt_top_n_tokens
        self.scored_positions = admission.prompt_length - 1 if admission.prompt_logprobs else 0
        """Each position before this one reports the log-probability of the token after it."""
        self.refused = False
        """Whether the request failed at its admission, so that none of its rows may run."""
        self.failed = False
        self.sampler = Sampler(admission.sampling)

    @property
    def prompt_ids(self) -> list[int]:
        """The prompt's tokens. Embeddings from a client stand for none."""
        is_embedded = any(not run.is_image for run in self.embedded_runs)
        return [] if is_embedded else self.token_ids[: self.prompt_length]

    def span(self, start: int, stop: int, tentative: int = 0) -> Span:
        """The slot's next span. Its last `tentative` tokens may be rejected or computed again."""
        span = Span(start, stop, self.block_table, self.lora_id, self.window_table or None)
        if self.state is None:
            return span
        return span._replace(state=self.state.advance(start, stop, tentative))

    def extend_window_table(self, blocks: list[int]) -> None:
        """Entries that a prefix hit has skipped are never read, so any block will do for them."""
        skipped = len(self.block_table) - len(self.window_table) - len(blocks)
        if skipped < 0:
            raise ValueError(f"slot {self.number} has more window blocks than blocks")
        self.window_table += [0] * skipped + blocks

    def record(self, position: int, token_id: int) -> None:
        """Appends a sampled token, or replaces its placeholder."""
        self.token_ids[position : position + 1] = [token_id]

    def fail(self, message: str, response: StepResponse) -> None:
        self.failed = True
        response.failures.add(slot=self.number, message=message)


class ScheduledRow(NamedTuple):
    """Positions `start` to `stop` of one slot, and the draft tokens that follow them."""

    slot: Slot
    start: int
    stop: int
    draft_tokens: list[int]


class SamplingPosition(NamedTuple):
    """A position whose token is sampled, from one row of logits."""

    slot: Slot
    position: int
    draft_tokens: Sequence[int]
    """The drafts just before this position. Its sample counts only if all are accepted."""

    def previous_token(self) -> int:
        drafts = self.draft_tokens
        return drafts[-1] if drafts else self.slot.token_ids[self.position - 1]


class Slots:
    """A step that breaks the protocol raises, since the router's state cannot be trusted."""

    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}

    def __getitem__(self, number: int) -> Slot:
        return self._slots[number]

    def update(
        self, step: StepRequest, num_token_ids: int, is_recurrent: bool, response: StepResponse
    ) -> list[Slot]:
        """Releases, then admits. Returns the new slots that can run, and fails the others."""
        for number in step.released_slots:
            del self._slots[number]
        admitted = []
        for admission in step.admissions:
            if admission.slot in self._slots:
                raise ValueError(f"slot {admission.slot} was admitted to while in use")
            slot = self._slots[admission.slot] = Slot(admission, is_recurrent)
            if (largest := max([*slot.token_ids, *admission.sampling.logit_bias])) >= num_token_ids:
                slot.refused = True
                cause = f"Token {largest} is not in the model's vocabulary; leave it out"
                slot.fail(cause, response)
            else:
                admitted.append(slot)
        for restore in step.restores:
            self._state_of(restore.slot).restore(restore.position, restore.state)
        for save in step.saves:
            self._state_of(save.slot).save(save.position, save.state)
        return admitted

    def rows(self, step: StepRequest) -> Iterator[ScheduledRow]:
        """Extends the block tables, and yields the rows that can be computed.

        A failed slot's row still runs if its tokens exist: GPU shards learn of a failure at
        different times, and all of them must compute the same batch.
        """
        new_blocks, all_drafts = iter(step.new_blocks), iter(step.draft_tokens)
        window_blocks = iter(step.new_window_blocks)
        window_counts = iter(step.new_window_block_counts)
        draft_counts = step.draft_counts or [0] * len(step.slots)
        fields = (step.slots, step.starts, step.lengths, step.new_block_counts, draft_counts)
        for number, start, length, block_count, draft_count in zip(*fields, strict=True):
            slot, stop = self._slots[number], start + length
            slot.block_table += islice(new_blocks, block_count)
            if (window_count := next(window_counts, None)) is not None:
                slot.extend_window_table(list(islice(window_blocks, window_count)))
            draft_tokens = list(islice(all_drafts, draft_count))
            if slot.refused or (slot.failed and stop > len(slot.token_ids)):
                continue
            if stop > len(slot.token_ids):
                raise ValueError(f"slot {number} was scheduled past its last token")
            if draft_tokens and stop < len(slot.token_ids):
                raise ValueError(f"slot {number} has draft tokens in a row that does not sample")
            yield ScheduledRow(slot, start, stop, draft_tokens)

    def _state_of(self, number: int) -> RecurrentState:
        if (state := self._slots[number].state) is None:
            raise ValueError(f"slot {number} has a checkpoint, but no recurrent state")
        return state
