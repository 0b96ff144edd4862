"""Repetition, frequency and presence penalties, from token counts that stay on the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from text_generation_server.backends.device import Device
from text_generation_server.runner.sampling import LARGEST_LOGIT
from text_generation_server.runner.slots import Pick, Slot

_UNSEEN = -1


class Penalties:
    """`Sampler.penalize` for all rows at once, without the host knowing the sampled tokens."""

    def __init__(self, device: Device, num_slots: int, num_token_ids: int) -> None:
        self._device = device
        # How often each token is in each slot's output: 0 if only in its prompt, or _UNSEEN.
        self._counts = torch.empty(num_slots, num_token_ids, dtype=torch.int32, device=device.place)
        # How many of each slot's tokens those counts cover.
        self._counted = [0] * num_slots

    def admit(self, slot: Slot) -> None:
        sampler = slot.sampler
        if sampler.penalizes:
            seen = list(sampler.seen)
            pairs = torch.tensor([seen, [sampler.counts[token_id] for token_id in seen]])
            ids, counts = self._device.upload(pairs)
            self._counts[slot.number].fill_(_UNSEEN).index_copy_(0, ids, counts.int())
            self._counted[slot.number] = len(slot.token_ids)

    def apply(self, logits: Tensor, picks: Sequence[Pick]) -> None:
        rows = [row for row, pick in enumerate(picks) if pick.slot.sampler.penalizes]
        if not rows:
            return
        picks = [picks[row] for row in rows]
        self._catch_up([pick.slot for pick in picks if not pick.assumed])
        places = torch.tensor([rows, [pick.slot.number for pick in picks]])
        penalized, numbers = self._device.upload(places)
        samplers = [pick.slot.sampler for pick in picks]
        settings = torch.tensor([[s.repetition or 1.0, s.frequency, s.presence] for s in samplers])
        repetition, frequency, presence = self._device.upload(settings).chunk(3, dim=1)

        x = logits.index_select(0, penalized)
        counts = self._counts.index_select(0, numbers)
        self._count_known(counts, dict(enumerate(pick.assumed for pick in picks)))
        repeated = torch.where(x > 0, x / repetition, x * repetition)
        repeated.clamp_(-LARGEST_LOGIT, LARGEST_LOGIT)
        x = torch.where((counts != _UNSEEN) & x.isfinite(), repeated, x)
        x = torch.where(counts > 0, x - (counts * frequency + presence), x)
        logits.index_copy_(0, penalized, x)

    def observe(self, slots: Sequence[Slot], latest_tokens: Tensor) -> None:
        """Counts the token that each of `slots` has just sampled."""
        numbers = [slot.number for slot in slots if slot.sampler.penalizes]
        if numbers:
            rows = self._device.upload_indices(numbers)
            _count(self._counts, rows, latest_tokens.index_select(0, rows))
        for number in numbers:
            self._counted[number] += 1

    def _catch_up(self, slots: Sequence[Slot]) -> None:
        """Counts the tokens that right guesses have added, which the host knows by now."""
        missing = {slot.number: slot.token_ids[self._counted[slot.number] :] for slot in slots}
        self._count_known(self._counts, missing)
        for slot in slots:
            self._counted[slot.number] = len(slot.token_ids)

    def _count_known(self, counts: Tensor, tokens_by_row: Mapping[int, Sequence[int]]) -> None:
        pairs = [(row, token) for row, tokens in tokens_by_row.items() for token in tokens]
        if pairs:
            _count(counts, *self._device.upload(torch.tensor(pairs)).unbind(dim=1))


def _count(counts: Tensor, rows: Tensor, token_ids: Tensor) -> None:
    """Adds one for each pair of a row and a token. Pairs may repeat."""
    places, flat = rows * counts.shape[1] + token_ids, counts.view(-1)
    seen = flat.index_select(0, places).clamp_(min=0)
    flat.index_copy_(0, places, seen).index_add_(0, places, torch.ones_like(seen))
