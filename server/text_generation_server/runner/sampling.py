"""One request's way of turning logits into tokens."""

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from text_generation_server.backends.base import Logits
from text_generation_server.backends.specs import SamplingParams
from text_generation_server.pb.shard_pb2 import Sampling
from text_generation_server.runner.watermark import Watermark

LARGEST_LOGIT = float(np.finfo(np.float32).max)
"""Penalties saturate here: an extreme one must not look like a fault of the model."""


class Sampler:
    """Its choices depend on the request alone, so a readmitted request goes on as it would have."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], output: Sequence[int]) -> None:
        given = {field.name: value for field, value in settings.ListFields()}
        self._seed: int | None = given.get("seed")
        self._filters = SamplingParams(
            *map(given.get, ("temperature", "top_k", "top_p", "typical_p"))
        )
        self.biased_ids = np.fromiter(settings.logit_bias, np.int64)
        self.biases = np.fromiter(map(settings.logit_bias.get, settings.logit_bias), np.float32)
        self.watermark = Watermark(settings.watermark) if "watermark" in given else None
        self.repetition: float | None = given.get("repetition_penalty")
        self.frequency, self.presence = settings.frequency_penalty, settings.presence_penalty
        self.penalizes = bool(self.repetition or self.frequency or self.presence)
        self.alters_logits = bool(self.penalizes or settings.logit_bias or self.watermark)
        self.seen = {*prompt, *output} if self.penalizes else set()
        self.counts = Counter(output)

    def observe(self, token_id: int) -> None:
        if self.penalizes:
            self.seen.add(token_id)
            self.counts[token_id] += 1

    def penalize(self, logits: Logits, assumed: Sequence[int]) -> None:
        """Changes one row on the host, as if the output went on with `assumed`."""
        if self.repetition:
            ids = np.fromiter(self.seen.union(assumed) if assumed else self.seen, np.int64)
            seen = logits[ids]
            changed = np.where(seen > 0, seen / self.repetition, seen * self.repetition)
            changed = changed.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
            logits[ids] = np.where(np.isfinite(seen), changed, seen)
        if self.frequency or self.presence:
            counts = self.counts + Counter(assumed) if assumed else self.counts
            times = np.fromiter(counts.values(), np.float32)
            logits[np.fromiter(counts, np.int64)] -= times * self.frequency + self.presence

    def draw(self, position: int) -> SamplingParams:
        if self._seed is None:
            return self._filters
        return self._filters._replace(noise=noise(self._seed, position))


def noise(seed: int, position: int) -> float:
    """Uniform in [0, 1), and independent from one seed or position to the next."""
    digest = blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53
