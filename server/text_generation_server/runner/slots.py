"""The requests that the router has admitted to this shard."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from text_generation_server.pb.shard_pb2 import Admission, StepRequest, StepResponse
from text_generation_server.runner.sampling import Sampler


class Slot:
    def __init__(self, admission: Admission) -> None:
        self.number = admission.slot
        self.token_ids = list(admission.token_ids)
        self.blocks: list[int] = []
        self.top_n_tokens = admission.top_n_tokens
        self.scored_positions = admission.prompt_length - 1 if admission.prompt_logprobs else 0
        """Each position before this one reports the log-probability of the token after it."""
        self.failed = False
        prompt, output = (
            self.token_ids[: admission.prompt_length],
            self.token_ids[admission.prompt_length :],
        )
        self.sampler = Sampler(admission.sampling, prompt, output)

    def append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self.sampler.observe(token_id)

    def fail(self, message: str, response: StepResponse) -> None:
        self.failed = True
        response.failures.add(slot=self.number, message=message)


class Row(NamedTuple):
    """Positions `start` to `stop` of one slot."""

    slot: Slot
    start: int
    stop: int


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
            if (largest := max(slot.token_ids)) >= num_token_ids:
                cause = f"Token {largest} is not in the model's vocabulary; leave it out"
                slot.fail(cause, response)
            else:
                admitted.append(slot)
        return admitted

    def rows(self, step: StepRequest) -> Iterator[Row]:
        """Extends the block tables, and yields the rows of the slots that have not failed."""
        new_blocks = iter(step.new_blocks)
        fields = zip(step.slots, step.starts, step.lengths, step.new_block_counts, strict=True)
        for number, start, length, block_count in fields:
            slot = self._slots[number]
            slot.blocks += islice(new_blocks, block_count)
            if slot.failed:
                continue
            if start + length > len(slot.token_ids):
                raise ValueError(f"slot {number} was scheduled past its last token")
            yield Row(slot, start, start + length)
