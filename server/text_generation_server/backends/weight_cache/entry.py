"""One shard's repacked weights of one checkpoint, and what else loading found out about them."""

import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from text_generation_server._kernels import Arena
from text_generation_server.checkpoint.tensors import Reads, TensorFiles

Answer = TypeVar("Answer")

StoredVector = tuple[str, int]
"""A vector's type, and its position in the arena."""


class Entry:
    """Answers by the digest of their question, with an arena for those too large for JSON.

    A question that it cannot answer is put to the checkpoint, so a load may use any part of an
    entry and add to it.
    """

    def __init__(self, tensors: TensorFiles, arena: Arena | None = None, index: int = 0) -> None:
        """`index` is what `save_index` returned for `arena`."""
        self.arena = arena or Arena()
        self.has_grown = False
        self._tensors = tensors
        self._answers: dict[str, tuple[Any, Reads]] = {}
        self._vectors: dict[bytes, int] = {}
        if arena is not None:
            self._answers = json.loads(arena.record(index))

    def remember(self, question: str, find: Callable[[], Answer]) -> Answer:
        """`find()`, which must be JSON, or else its answer from an earlier start.

        Either way the tensors that it reads count as read, so the fingerprint is the same.
        """
        if question in self._answers:
            answer, reads = self._answers[question]
            self._tensors.count_as_read(Reads(*reads))
        else:
            with self._tensors.noting_reads() as reads:
                answer = find()
            self._answers[question], self.has_grown = (answer, reads), True
        return cast(Answer, answer)

    def save_vector(self, vector: Tensor | None) -> StoredVector | None:
        """Equal vectors, such as the input order of Q, K and V, are stored once."""
        if vector is None:
            return None
        content = vector.numpy().tobytes()
        if (digest := xxh3_128_digest(content)) not in self._vectors:
            self._vectors[digest] = self.arena.save_record(content)
        return str(vector.dtype).removeprefix("torch."), self._vectors[digest]

    def vector(self, stored: StoredVector | None) -> Tensor | None:
        if stored is None:
            return None
        dtype, position = stored
        return torch.frombuffer(bytearray(self.arena.record(position)), dtype=getattr(torch, dtype))

    def save_index(self) -> int:
        """Moves the answers into the arena, and returns their position. This ends the load."""
        answers, self._answers = self._answers, {}
        return self.arena.save_record(json.dumps(answers, separators=(",", ":")).encode())
