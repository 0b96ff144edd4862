"""The part of a matrix that one shard reads."""

from typing import NamedTuple

from torch import Tensor

from text_generation_server.weights.bits import WORD_BITS, word_count

Index = slice | Tensor
ALL = slice(None)


class WeightSlice(NamedTuple):
    """Reading one gives a matrix over the inputs of `rows` alone, in their stored order.

    For packed weights that equals `slice_rows(...).without_permutation()`, then `select_columns`.
    """

    rows: range | None = None
    """Stored rows, at multiples of `row_alignment`. None keeps all, with their permutation."""
    columns: Index = ALL

    def packed_columns(self, out_features: int, bits: int) -> tuple[slice, Index]:
        """For a table packed along the columns: the words to read, and what to keep of those."""
        if isinstance(self.columns, slice):
            first, stop, _ = self.columns.indices(out_features)
        else:
            first, stop = int(self.columns.min()), int(self.columns.max()) + 1
        start = first - first % WORD_BITS  # Every 32nd value begins a word, at any width.
        words = slice(word_count(start, bits), word_count(stop, bits))
        if isinstance(self.columns, slice):
            return words, slice(first - start, stop - start)
        return words, self.columns - start


WHOLE = WeightSlice()
