"""One request's way of turning logits into tokens."""

import math
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import torch
from torch import Tensor

from text_generation_server.backends.base import Draw
from text_generation_server.pb.shard_pb2 import Sampling

NOT_FINITE = (
    "The model produced NaN or infinite logits. Its weights may be damaged; "
    "if its values overflow 16 bits, serve it with --dtype bfloat16 or float32"
)

_LARGEST = torch.finfo(torch.float32).max


class Sampler:
    """Its choices depend on the request alone, so a readmitted request goes on as it would have."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], output: Sequence[int]) -> None:
        given = {field.name: value for field, value in settings.ListFields()}
        self._seed: int | None = given.get("seed")
        self._filters = Draw(*map(given.get, ("temperature", "top_k", "top_p", "typical_p")))
        self.repetition: float | None = given.get("repetition_penalty")
        self.frequency, self.presence = settings.frequency_penalty, settings.presence_penalty
        self.seen = {*prompt, *output}
        self.counts = Counter(output)
        self.penalizes = bool(self.repetition or self.frequency or self.presence)

    def observe(self, token_id: int) -> None:
        self.seen.add(token_id)
        self.counts[token_id] += 1

    def penalize(self, logits: Tensor) -> None:
        if self.repetition:
            ids = torch.tensor(list(self.seen))
            seen = logits[ids]
            changed = torch.where(seen > 0, seen / self.repetition, seen * self.repetition)
            # An extreme penalty must not overflow into what looks like a fault of the model.
            logits[ids] = torch.where(seen.isfinite(), changed.clamp(-_LARGEST, _LARGEST), seen)
        if self.counts and (self.frequency or self.presence):
            counts = torch.tensor(list(self.counts.values()))
            logits[list(self.counts)] -= counts * self.frequency + self.presence

    def draw(self, position: int) -> Draw:
        if self._seed is None:
            return self._filters
        return self._filters._replace(noise=noise(self._seed, position))


def noise(seed: int, position: int) -> float:
    """Uniform in [0, 1), and independent from one seed or position to the next."""
    digest = blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def logprobs_of(logits: Tensor, token_ids: Tensor, known: tuple[int, float]) -> list[float]:
    """Log-probabilities from one that is known, so that all share its normalizer to the bit."""
    token_id, logprob = known
    values: list[float] = (logits[token_ids] - logits[token_id] + logprob).tolist()
    return values


def likeliest(logits: Tensor, count: int) -> Tensor:
    """Up to `count` token ids, best first, without those that were ruled out."""
    values, ids = logits.topk(min(count, len(logits)))
    return ids[values > -math.inf]
