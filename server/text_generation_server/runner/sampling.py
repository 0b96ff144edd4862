"""One request's sampling settings."""

from hashlib import blake2b

import numpy as np

from text_generation_server.backends.specs import SamplingParams
from text_generation_server.pb.shard_pb2 import Sampling
from text_generation_server.runner.watermark import Watermark


class Sampler:
    """It keeps no state between tokens, so a preempted request resumes as it would have gone on."""

    def __init__(self, settings: Sampling) -> None:
        given = {field.name: value for field, value in settings.ListFields()}
        self._seed: int | None = given.get("seed")
        self._filters = SamplingParams(
            *map(given.get, ("temperature", "top_k", "top_p", "min_p", "typical_p"))
        )
        self.biased_ids = np.fromiter(settings.logit_bias, np.int64)
        self.biases = np.fromiter(map(settings.logit_bias.get, settings.logit_bias), np.float32)
        self.watermark = Watermark(settings.watermark) if "watermark" in given else None
        repetition = settings.repetition_penalty
        self.penalties = (repetition or 1.0, settings.frequency_penalty, settings.presence_penalty)
        self.penalizes = bool(repetition or settings.frequency_penalty or settings.presence_penalty)
        self.alters_logits = bool(self.penalizes or settings.logit_bias or self.watermark)

    def params_at(self, position: int) -> SamplingParams:
        if self._seed is None:
            return self._filters
        return self._filters._replace(noise=noise(self._seed, position))


def noise(seed: int, position: int) -> float:
    """Uniform in [0, 1), and independent from one seed or position to the next."""
    digest = blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53
