"""Repetition, frequency and presence penalties, from token counts on the logits' device."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from text_generation_server.runner.arrays import Array, DeviceArrays, HostArrays
from text_generation_server.runner.slots import SamplingPosition, Slot

# A penalized logit saturates here, so that an extreme penalty does not look like a model's fault.
LARGEST_LOGIT = float(np.finfo(np.float32).max)
_UNSEEN = -1


class Penalties:
    def __init__(self, arrays: HostArrays | DeviceArrays, num_slots: int, vocab_size: int) -> None:
        self._arrays, xp = arrays, arrays.xp
        # How often each token is in each slot's output: 0 if it is only in the prompt, and
        # _UNSEEN if in neither. With integer counts, NumPy would compute penalties in float64.
        shape, device = (num_slots, vocab_size), str(arrays.torch_device)
        self._counts = xp.empty(shape, dtype=xp.float32, device=device)
        self._num_counted: dict[int, int] = {}  # By slot: how many of its tokens the counts cover.

    def admit(self, slot: Slot) -> None:
        if slot.sampler.penalizes:
            prompt_ids = np.unique(np.array(slot.token_ids[: slot.prompt_length], np.int64))
            self._counts[slot.number] = _UNSEEN
            _increment(self._counts[slot.number], self._arrays.upload(prompt_ids), 0)
            self._num_counted[slot.number] = slot.prompt_length

    def apply(self, logits: Array, positions: Sequence[SamplingPosition]) -> None:
        rows = [row for row, each in enumerate(positions) if each.slot.sampler.penalizes]
        if not rows:
            return
        xp, upload = self._arrays.xp, self._arrays.upload
        slots = [positions[row].slot for row in rows]
        self._count_new_tokens(slots)
        logit_rows, slot_numbers = upload(np.array([rows, [slot.number for slot in slots]]))
        counts = self._arrays.take_rows(self._counts, slot_numbers)
        self._count(counts, {index: positions[row].draft_tokens for index, row in enumerate(rows)})

        index, ids = self._arrays.covering_indices(counts != _UNSEEN)
        settings = upload(np.array([slot.sampler.penalties for slot in slots], np.float32))
        repetition, frequency, presence = settings.T[:, index]
        x, counts = logits[logit_rows[index], ids], counts[index, ids]
        scaled = xp.where(x > 0, x / repetition, x * repetition).clip(-LARGEST_LOGIT, LARGEST_LOGIT)
        x = xp.where((counts != _UNSEEN) & xp.isfinite(x), scaled, x)
        x = xp.where(counts > 0, x - (counts * frequency + presence), x)
        logits[logit_rows[index], ids] = x

    def count_latest_tokens(self, slots: Sequence[Slot], latest_tokens: Array) -> None:
        """Counts the token that each slot has just sampled, before the host knows it."""
        if numbers := [slot.number for slot in slots if slot.sampler.penalizes]:
            rows = self._arrays.upload(np.array(numbers))
            _increment(self._counts, (rows, latest_tokens[rows]), 1)
        for number in numbers:
            self._num_counted[number] += 1

    def _count_new_tokens(self, slots: Sequence[Slot]) -> None:
        new = {slot.number: slot.token_ids[self._num_counted[slot.number] :] for slot in slots}
        self._count(self._counts, new)
        self._num_counted |= {slot.number: len(slot.token_ids) for slot in slots}

    def _count(self, counts: Array, tokens_by_row: Mapping[int, Sequence[int]]) -> None:
        if pairs := Counter((row, token) for row, ids in tokens_by_row.items() for token in ids):
            entries = np.array([(*pair, times) for pair, times in pairs.items()])
            rows, ids, times = self._arrays.upload(entries).T
            _increment(counts, (rows, ids), times)


def _increment(counts: Array, index: Array, times: Array) -> None:
    """Marks the entries as seen, and adds `times` to them. `index` may not repeat an entry."""
    counts[index] = counts[index].clip(min=0) + times
