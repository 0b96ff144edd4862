"""The drafting loop: runs a proposer token by token, until a draft is unlikely to be accepted.

It decides from the router's numbers and the proposer's logits alone, so all shards decide alike.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from text_generation_server.backends.specs import Batch, Span
from text_generation_server.pb.shard_pb2 import Draft, Proposal, StepResponse
from text_generation_server.runner.proposers.base import CompiledProposer
from text_generation_server.runner.slots import SamplingPosition, Slot, Slots

Sample = Callable[[Tensor, Sequence[SamplingPosition]], list[tuple[int, float]]]
"""From a proposer's logits to each row's token and log-probability, by its request's settings."""


@dataclass
class _Row:
    """One proposal, as far as it has got."""

    slot: Slot
    proposal: Proposal
    start: int
    inputs: list[int]
    """The tokens of the next pass, from position `start` on. Empty once the row is done."""
    drafts: bool
    token_ids: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    num_verified: int = 0
    chance: float = 1.0
    """The chance that the target accepts all of `token_ids`."""

    def append(self, token_id: int, probability: float) -> None:
        """Adds a draft token, and decides whether to verify it and whether to draft another."""
        proposal, index = self.proposal, len(self.token_ids)
        self.token_ids.append(token_id)
        self.probabilities.append(probability)
        bins = len(proposal.acceptance)
        self.chance *= proposal.acceptance[min(int(probability * bins), bins - 1)]
        if self.chance < proposal.min_chance_to_verify[index]:
            return
        self.num_verified = count = index + 1
        thresholds = proposal.min_chance_to_draft
        if count < len(thresholds) and self.chance >= thresholds[count]:
            self.inputs = [token_id]


class Drafter:
    def __init__(self, proposer: CompiledProposer, sample: Sample) -> None:
        self.proposer, self._sample = proposer, sample

    def draft(
        self, proposals: Sequence[Proposal], slots: Slots, response: StepResponse
    ) -> dict[int, list[int]]:
        """Reports the drafts in `response`, and returns the tokens to verify, by slot number."""
        rows = [self._start(proposal, slots[proposal.slot]) for proposal in proposals]
        while active := [row for row in rows if row.inputs]:
            started = time.perf_counter()
            self._run_pass(active, depth=len(response.proposer_seconds))
            response.proposer_seconds.append(time.perf_counter() - started)
        response.drafts.extend(
            Draft(
                slot=row.slot.number,
                token_ids=row.token_ids,
                probabilities=row.probabilities,
                num_verified=row.num_verified,
            )
            for row in rows
            if row.token_ids
        )
        return {row.slot.number: row.token_ids[: row.num_verified] for row in rows}

    def _start(self, proposal: Proposal, slot: Slot) -> _Row:
        """A failed slot still catches up, since other requests may share its blocks."""
        start, stop = proposal.start, proposal.start + proposal.length
        drafts = bool(proposal.min_chance_to_draft) and not slot.failed
        if drafts and stop != len(slot.token_ids):
            raise ValueError(f"slot {slot.number} cannot draft from anywhere but its last token")
        inputs = slot.token_ids[start:stop] if self.proposer.can_draft(slot) else []
        return _Row(slot, proposal, start, inputs, drafts)

    def _run_pass(self, rows: Sequence[_Row], depth: int) -> None:
        batch = Batch([], [], [])
        for row in rows:
            stop = row.start + len(row.inputs)
            batch.spans.append(Span(row.start, stop, row.slot.block_table))
            batch.token_ids.extend(row.inputs)
            if row.drafts:
                batch.logits_indices.append(len(batch.token_ids) - 1)
            row.start, row.inputs = stop, []
        logits = self.proposer.draft(batch, [row.slot for row in rows], depth)
        if not (drafting := [row for row in rows if row.drafts]):
            return
        # The noise is the target's own for that position, so a sampled draft tends to agree too.
        positions = [SamplingPosition(row.slot, row.start, row.token_ids) for row in drafting]
        for row, (token_id, logprob) in zip(drafting, self._sample(logits, positions), strict=True):
            # Faulty logits give a token too, so that the router sees misses and stops asking.
            row.append(token_id, 0.0 if math.isnan(logprob) else math.exp(logprob))
