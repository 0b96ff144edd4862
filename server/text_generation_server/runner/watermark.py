"""The watermark of Kirchenbauer et al., with TGI's key and seeding."""

import numpy as np
import torch
from torch import Tensor

from text_generation_server.pb import shard_pb2 as pb

_HASH_KEY = 15485863


class Watermark:
    def __init__(self, settings: pb.Watermark) -> None:
        # The decimal that the operator gave: 0.7 in 32 bits favours 34,999 of 50,000 tokens.
        self._gamma = float(str(np.float32(settings.gamma)))
        self._delta = settings.delta

    def bias(self, previous_token: int, vocab_size: int, place: torch.device) -> Tensor:
        """What to add to each logit of the model's head.

        Detectors repeat torch's permutation, which differs between a CPU and a GPU.
        """
        generator = torch.Generator(place).manual_seed(_HASH_KEY * previous_token)
        order = torch.randperm(vocab_size, generator=generator, device=place)
        favoured = order[: int(vocab_size * self._gamma)]
        return torch.zeros(vocab_size, device=place).index_fill_(0, favoured, self._delta)
