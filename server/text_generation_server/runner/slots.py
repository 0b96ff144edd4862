"""The requests that the router has admitted to this shard."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from text_generation_server.backends.specs import Span
from text_generation_server.pb.shard_pb2 import Admission, StepRequest, StepResponse
from text_generation_server.runner.sampling import Sampler


class Slot:
    def __init__(self, admission: Admission) -> None:
        self.number = admission.slot
        self.adapter = admission.adapter
        self.token_ids = list(admission.token_ids)
        self.blocks: list[int] = []
        self.top_n_tokens = admission.top_n_tokens
        self.prompt_top_n_tokens = admission.prompt_top_n_tokens
        self.scored_positions = admission.prompt_length - 1 if admission.prompt_logprobs else 0
        """Each position before this one reports the log-probability of the token after it."""
        self.refused = False
        """It failed at its admission, and nothing of it can be computed."""
        self.failed = False
        prompt, output = (
            self.token_ids[: admission.prompt_length],
            self.token_ids[admission.prompt_length :],
        )
        self.sampler = Sampler(admission.sampling, prompt, output)

    def span(self, start: int, stop: int) -> Span:
        return Span(start, stop, self.blocks, self.adapter)

    def record(self, position: int, token_id: int) -> None:
        """Appends a sampled token, or puts it in place of what stood in for it."""
        self.token_ids[position : position + 1] = [token_id]
        self.sampler.observe(token_id)

    def fail(self, message: str, response: StepResponse) -> None:
        self.failed = True
        response.failures.add(slot=self.number, message=message)


class Row(NamedTuple):
    """Positions `start` to `stop` of one slot, and the tokens that may follow them."""

    slot: Slot
    start: int
    stop: int
    draft_tokens: list[int]


class Pick(NamedTuple):
    """A token to sample, from one row of logits."""

    slot: Slot
    position: int
    assumed: Sequence[int]
    """The guesses between the slot's tokens and this one. It counts only if all were right."""

    @property
    def previous_token(self) -> int:
        return self.assumed[-1] if self.assumed else self.slot.token_ids[self.position - 1]


class Slots:
    """A request that breaks the protocol raises: the router's state can no longer be trusted."""

    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}

    def update(self, step: StepRequest, num_token_ids: int, response: StepResponse) -> list[Slot]:
        """Releases, then admits. Returns the new slots that can run, and fails the others."""
        for number in step.released_slots:
            del self._slots[number]
        admitted = []
        for admission in step.admissions:
            if admission.slot in self._slots:
                raise ValueError(f"slot {admission.slot} was admitted to while in use")
            slot = self._slots[admission.slot] = Slot(admission)
            if (largest := max([*slot.token_ids, *admission.sampling.logit_bias])) >= num_token_ids:
                slot.refused = True
                cause = f"Token {largest} is not in the model's vocabulary; leave it out"
                slot.fail(cause, response)
            else:
                admitted.append(slot)
        return admitted

    def rows(self, step: StepRequest) -> Iterator[Row]:
        """Extends the block tables, and yields the rows that can be computed.

        A failed slot's row is among them if its tokens are there. On a device a failure is found
        at no fixed time, and the shards of one model must all compute the same batch.
        """
        new_blocks, all_guesses = iter(step.new_blocks), iter(step.draft_tokens)
        draft_counts = step.draft_counts or [0] * len(step.slots)
        fields = (step.slots, step.starts, step.lengths, step.new_block_counts, draft_counts)
        for number, start, length, block_count, guess_count in zip(*fields, strict=True):
            slot, stop = self._slots[number], start + length
            slot.blocks += islice(new_blocks, block_count)
            draft_tokens = list(islice(all_guesses, guess_count))
            if slot.refused or (slot.failed and stop > len(slot.token_ids)):
                continue
            if stop > len(slot.token_ids):
                raise ValueError(f"slot {number} was scheduled past its last token")
            if draft_tokens and stop < len(slot.token_ids):
                raise ValueError(f"slot {number} has draft tokens in a row that does not sample")
            yield Row(slot, start, stop, draft_tokens)
