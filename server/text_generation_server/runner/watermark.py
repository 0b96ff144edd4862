"""The watermark of Kirchenbauer et al., with TGI's key and seeding."""

import numpy as np
import torch
from torch import Tensor

from text_generation_server.pb import shard_pb2 as pb

_HASH_KEY = 15485863


class Watermark:
    def __init__(self, settings: pb.Watermark) -> None:
        # Recover the decimal that was typed: float32's 0.7 would favour 34,999 of 50,000 tokens.
        self._gamma = float(str(np.float32(settings.gamma)))
        self._delta = settings.delta

    def bias(self, previous_token: int, vocab_size: int, device: torch.device) -> Tensor:
        """What to add to each of the model's logits: `delta` for the green list, and otherwise 0.

        A detector must use the same kind of device, since torch's permutation depends on it.
        """
        generator = torch.Generator(device).manual_seed(_HASH_KEY * previous_token)
        order = torch.randperm(vocab_size, generator=generator, device=device)
        favoured = order[: int(vocab_size * self._gamma)]
        return torch.zeros(vocab_size, device=device).index_fill_(0, favoured, self._delta)
