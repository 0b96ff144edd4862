"""Which tokens may be sampled: those that model and tokenizer share, and that a mask allows."""

import numpy as np
from numpy.typing import NDArray

from text_generation_server.pb.shard_pb2 import Masks, WarmupRequest

Mask = NDArray[np.uint8]
"""Token i is allowed if bit i % 8 of byte i // 8 is set."""

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")

MASK_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)
"""[256, 8]: what each byte of a mask adds to its tokens' logits. Adding lets no NaN hide."""


class Vocabulary:
    def __init__(self, head_size: int, limits: WarmupRequest) -> None:
        self.head_size = head_size
        # Ids that only the head has, or only the tokenizer, can be neither read nor sampled.
        self.size = min(limits.num_token_ids, head_size)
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
