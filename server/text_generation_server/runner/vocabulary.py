"""Which tokens may be sampled: those that model and tokenizer share, and that a mask allows."""

import numpy as np
from numpy.typing import NDArray

from text_generation_server.pb.shard_pb2 import Masks, WarmupRequest

Mask = NDArray[np.uint8]
"""Token i is allowed if bit i % 8 of byte i // 8 is set."""


class Vocabulary:
    def __init__(self, model_size: int, limits: WarmupRequest) -> None:
        self.model_size = model_size
        # An id that only the model or only the tokenizer has is neither accepted nor sampled.
        self.size = min(limits.num_token_ids, model_size)
        self.unused_ids = np.array([i for i in limits.unused_token_ids if i < self.size], np.int64)
        self.mask_bytes = -(-self.size // 8)

    def masks_by_slot(self, masks: Masks) -> dict[int, Mask]:
        if any(len(allowed) < self.mask_bytes for allowed in masks.allowed):
            raise ValueError(f"a mask has fewer than {self.size} bits")
        arrays = (np.frombuffer(allowed, np.uint8, self.mask_bytes) for allowed in masks.allowed)
        return dict(zip(masks.slots, arrays, strict=True))

    def allows_any(self, mask: Mask) -> bool:
        allowed = np.unpackbits(mask, count=self.size, bitorder="little")
        allowed[self.unused_ids] = 0
        return bool(allowed.any())
