"""Repetition, frequency and presence penalties.

`_penalize` is the arithmetic for all devices. Only the token counts are kept differently: sparse
on the CPU, and dense on a GPU, whose latest tokens the host does not know yet.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from text_generation_server.backends.base import Logits
from text_generation_server.backends.device import Device
from text_generation_server.runner.arrays import Array
from text_generation_server.runner.slots import SamplingPosition, Slot

# A penalized logit saturates here, so that an extreme penalty does not look like a model's fault.
LARGEST_LOGIT = float(np.finfo(np.float32).max)
_UNSEEN = -1


def _penalize(xp: Any, logits: Array, counts: Array, penalties: Sequence[Array]) -> Array:
    """A count is a token's number of times in the output, 0 if only in the prompt, or _UNSEEN."""
    repetition, frequency, presence = penalties
    scaled = xp.where(logits > 0, logits / repetition, logits * repetition)
    is_repeated = (counts != _UNSEEN) & xp.isfinite(logits)
    logits = xp.where(is_repeated, scaled.clip(-LARGEST_LOGIT, LARGEST_LOGIT), logits)
    return xp.where(counts > 0, logits - (counts * frequency + presence), logits)


class HostPenalties:
    """It touches only the logits of the tokens that a request has seen."""

    def __init__(self) -> None:
        # By slot: its counts, and how many of its tokens they cover.
        self._counted: dict[int, tuple[Counter[int], int]] = {}

    def admit(self, slot: Slot) -> None:
        prompt = slot.prompt_ids if slot.sampler.penalizes else []
        self._counted[slot.number] = Counter(dict.fromkeys(prompt, 0)), slot.prompt_length

    def apply(self, logits: Logits, positions: Sequence[SamplingPosition]) -> None:
        for row, (slot, _, draft_tokens) in zip(logits, positions, strict=True):
            if slot.sampler.penalizes:
                counts, covered = self._counted[slot.number]
                counts.update(slot.token_ids[covered:])
                self._counted[slot.number] = counts, len(slot.token_ids)
                if draft_tokens:
                    (counts := counts.copy()).update(draft_tokens)
                ids, times = np.fromiter(counts, np.int64), np.fromiter(counts.values(), np.float32)
                row[ids] = _penalize(np, row[ids], times, slot.sampler.penalties)


class DevicePenalties:
    """It works on whole rows, since the host would have to wait to learn which tokens were seen."""

    def __init__(self, device: Device, num_slots: int, vocab_size: int) -> None:
        self._upload = device.upload
        self._counts = torch.empty(num_slots, vocab_size, device=device.torch_device)
        self._covered: dict[int, int] = {}  # By slot: how many of its tokens the counts cover.

    def admit(self, slot: Slot) -> None:
        if slot.sampler.penalizes:
            prompt = self._upload(torch.tensor(slot.prompt_ids).long())
            self._counts[slot.number].fill_(_UNSEEN).index_fill_(0, prompt, 0)
            self._covered[slot.number] = slot.prompt_length

    def apply(self, logits: Tensor, positions: Sequence[SamplingPosition]) -> None:
        rows = [row for row, each in enumerate(positions) if each.slot.sampler.penalizes]
        if not rows:
            return
        slots = [positions[row].slot for row in rows]
        new = {slot.number: slot.token_ids[self._covered[slot.number] :] for slot in slots}
        self._count(self._counts, new)
        self._covered |= {slot.number: len(slot.token_ids) for slot in slots}

        logit_rows, numbers = self._upload(torch.tensor([rows, [slot.number for slot in slots]]))
        counts = self._counts.index_select(0, numbers)
        self._count(counts, {index: positions[row].draft_tokens for index, row in enumerate(rows)})
        penalties = self._upload(torch.tensor([slot.sampler.penalties for slot in slots]))
        selected = logits.index_select(0, logit_rows)
        logits.index_copy_(0, logit_rows, _penalize(torch, selected, counts, penalties.chunk(3, 1)))

    def count_latest_tokens(self, slots: Sequence[Slot], latest_tokens: Tensor) -> None:
        """Counts the token that each slot has just sampled, before the host knows it."""
        if numbers := [slot.number for slot in slots if slot.sampler.penalizes]:
            rows = self._upload(torch.tensor(numbers))
            _increment(self._counts, rows, latest_tokens[rows], 1)
        for number in numbers:
            self._covered[number] += 1

    def _count(self, counts: Tensor, tokens_by_row: Mapping[int, Sequence[int]]) -> None:
        if pairs := Counter((row, token) for row, ids in tokens_by_row.items() for token in ids):
            entries = torch.tensor([(*pair, times) for pair, times in pairs.items()])
            _increment(counts, *self._upload(entries).T)


def _increment(counts: Tensor, rows: Tensor, token_ids: Tensor, times: Tensor | int) -> None:
    """Marks the entries as seen, and adds `times` to them. No entry may be named twice."""
    counts[rows, token_ids] = counts[rows, token_ids].clamp(min=0) + times
