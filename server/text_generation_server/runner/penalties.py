"""Repetition, frequency and presence penalties, from token counts that stay on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.device import Device
from text_generation_server.runner.slots import Slot

_LARGEST = torch.finfo(torch.float32).max
_UNSEEN = -1


class Penalized(NamedTuple):
    """The rows of a step's logits that have penalties, and their slots."""

    rows: Tensor
    slots: Tensor


class Penalties:
    """`Sampler.penalize` for all rows at once, without the host knowing the sampled tokens."""

    def __init__(self, device: Device, num_slots: int, num_token_ids: int) -> None:
        self._device = device
        # How often each token is in each slot's output: 0 if only in its prompt, or _UNSEEN.
        self._counts = torch.empty(num_slots, num_token_ids, dtype=torch.int32, device=device.place)

    def admit(self, slot: Slot) -> None:
        sampler = slot.sampler
        if sampler.penalizes:
            seen = list(sampler.seen)
            pairs = torch.tensor([seen, [sampler.counts[token_id] for token_id in seen]])
            ids, counts = self._device.upload(pairs)
            self._counts[slot.number].fill_(_UNSEEN).index_copy_(0, ids, counts.int())

    def apply(self, logits: Tensor, slots: Sequence[Slot]) -> Penalized | None:
        rows = [row for row, slot in enumerate(slots) if slot.sampler.penalizes]
        if not rows:
            return None
        places = torch.tensor([rows, [slots[row].number for row in rows]])
        penalized = Penalized(*self._device.upload(places))
        samplers = [slots[row].sampler for row in rows]
        settings = torch.tensor([[s.repetition or 1.0, s.frequency, s.presence] for s in samplers])
        repetition, frequency, presence = self._device.upload(settings).chunk(3, dim=1)

        x = logits.index_select(0, penalized.rows)
        counts = self._counts.index_select(0, penalized.slots)
        # An extreme penalty must not overflow into what looks like a fault of the model.
        repeated = torch.where(x > 0, x / repetition, x * repetition).clamp_(-_LARGEST, _LARGEST)
        x = torch.where((counts != _UNSEEN) & x.isfinite(), repeated, x)
        x = torch.where(counts > 0, x - (counts * frequency + presence), x)
        logits.index_copy_(0, penalized.rows, x)
        return penalized

    def observe(self, penalized: Penalized, token_ids: Tensor) -> None:
        """Counts the tokens that the step sampled, one for each row of its logits."""
        places = penalized.slots * self._counts.shape[1] + token_ids.index_select(0, penalized.rows)
        counts = self._counts.view(-1)
        counts.index_copy_(0, places, counts.index_select(0, places).clamp_(min=0) + 1)
