"""A weight whose values are read only if its entry lacks something that is asked of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from torch import Tensor

from text_generation_server._kernels import Arena, Matrix
from text_generation_server.backends.weight_cache import keys
from text_generation_server.backends.weight_cache.entry import Entry, StoredVector
from text_generation_server.weights import TrellisWeight, Weight

Note = TypeVar("Note")


class HadamardScales(NamedTuple):
    """The vectors of a `TrellisWeight` that the transforms around its GEMM take."""

    input_scales: Tensor
    output_scales: Tensor
    columns: Tensor | None


class _Outline(NamedTuple):
    encoding: str
    row_alignment: int
    in_features: int
    out_features: int
    permutation: StoredVector | None
    hadamard_scales: list[StoredVector | None] | None


class CachedWeight:
    """Meets the `Weight` protocol for any encoding. Its key says how it is made: by a read of the
    checkpoint, or from other cached weights."""

    def __init__(self, entry: Entry, key: object, make: Callable[[], Weight]) -> None:
        self._entry, self._key, self._make = entry, keys.digest(key), make
        self._outline = outline = _Outline(*entry.remember(self._key, self._describe))
        self.encoding, self.row_alignment = outline.encoding, outline.row_alignment
        self.in_features, self.out_features = outline.in_features, outline.out_features

    @cached_property
    def values(self) -> Weight:
        """The weight in its own encoding. This reads the checkpoint."""
        weight = self._make()
        del self._make  # It holds the weights that this one is made from.
        return weight

    @cached_property
    def permutation(self) -> Tensor | None:
        return self._entry.vector(self._outline.permutation)

    @cached_property
    def hadamard_scales(self) -> HadamardScales | None:
        stored = self._outline.hadamard_scales
        return None if stored is None else HadamardScales._make(map(self._entry.vector, stored))

    def dequantize(self) -> Tensor:
        return self.values.dequantize()

    def select_columns(self, columns: slice | Tensor) -> CachedWeight:
        return self.derive(("columns", columns), lambda weight: weight.select_columns(columns))

    def with_permutation(self, permutation: Tensor, in_features: int) -> CachedWeight:
        return self.derive(
            ("permutation", permutation, in_features),
            lambda weight: weight.with_permutation(permutation, in_features),
        )

    def concat_refusal(self, other: Weight) -> str | None:
        if not isinstance(other, CachedWeight) or other._entry is not self._entry:
            return "only some are in the weight cache"
        key = keys.digest((self._key, "refusal", other._key))
        return self._entry.remember(key, lambda: self.values.concat_refusal(other.values))

    def concat(self, others: Sequence[CachedWeight]) -> CachedWeight:
        return self.derive(
            ("concat", [other._key for other in others]),
            lambda weight: weight.concat([other.values for other in others]),
        )

    def derive(self, change: object, apply: Callable[[Weight], Weight]) -> CachedWeight:
        """`change` must name `apply` and hold all its arguments."""
        return CachedWeight(self._entry, (self._key, change), lambda: apply(self.values))

    def repacked(
        self, setting: object, repack: Callable[[Weight, Arena], tuple[Matrix, Note]]
    ) -> tuple[Matrix, Note]:
        """`repack` builds the matrix in the arena, and gives a note on it that JSON can hold."""
        arena = self._entry.arena

        def save() -> tuple[int, Note]:
            matrix, note = repack(self.values, arena)
            return arena.save_matrix(matrix), note

        position, note = self._entry.remember(keys.digest((self._key, "matrix", setting)), save)
        return arena.matrix(position), note

    def _describe(self) -> _Outline:
        weight, save = self.values, self._entry.save_vector
        scales = hadamard_scales(weight)
        return _Outline(
            weight.encoding,
            weight.row_alignment,
            weight.in_features,
            weight.out_features,
            save(weight.permutation),
            None if scales is None else list(map(save, scales)),
        )


def hadamard_scales(weight: Weight) -> HadamardScales | None:
    """None unless the weight is a trellis, cached or not."""
    if isinstance(weight, TrellisWeight):
        return HadamardScales(weight.input_scales, weight.output_scales, weight.columns)
    return weight.hadamard_scales if isinstance(weight, CachedWeight) else None
