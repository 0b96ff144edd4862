"""One shard's repacked weights of one checkpoint, and what else loading found out about them."""

import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from text_generation_server._kernels import Arena
from text_generation_server.checkpoint.tensors import Reads, TensorFiles

Value = TypeVar("Value")

StoredVector = tuple[str, int]
"""A vector's type, and its position in the arena."""


class Entry:
    """An index of JSON values by key, and an arena for the matrices and vectors that they name.

    A value that is missing is computed from the checkpoint, so a load may use any part of an
    entry and add to it.
    """

    def __init__(self, tensors: TensorFiles, arena: Arena | None = None, index: int = 0) -> None:
        """`index` is what `save_index` returned for `arena`."""
        self.arena = arena or Arena()
        self.has_grown = False
        self._tensors = tensors
        self._values: dict[str, tuple[Any, Reads]] = {}
        self._vectors: dict[bytes, int] = {}
        if arena is not None:
            self._values = json.loads(arena.record(index))

    def remember(self, key: str, find: Callable[[], Value]) -> Value:
        """`find()`, which must be JSON, or else its value from an earlier start.

        Either way the tensors that it reads count as read, so the fingerprint is the same.
        """
        if key in self._values:
            value, reads = self._values[key]
            self._tensors.count_as_read(Reads(*reads))
        else:
            with self._tensors.noting_reads() as reads:
                value = find()
            self._values[key], self.has_grown = (value, reads), True
        return cast(Value, value)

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
        """Moves the values into the arena, and returns their position. This ends the load."""
        values, self._values = self._values, {}
        return self.arena.save_record(json.dumps(values, separators=(",", ":")).encode())
