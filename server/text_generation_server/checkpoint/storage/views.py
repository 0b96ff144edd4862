"""A tensor that a file stores in another form than models expect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.slicing import Index
    from text_generation_server.checkpoint.storage.base import WeightsFile


class View(NamedTuple):
    rows: Sequence[int]
    """The stored row for each of its own. A `range` must have a step of 1."""
    is_transposed: bool = False
    """Whether `rows` are its columns instead."""
    shift: float = 0.0
    """What to add to the stored values, in float32."""

    def load(self, file: WeightsFile, name: str, part: Sequence[Index]) -> Tensor:
        import torch  # Imported here, so that reading only headers does not need torch.

        wanted, columns = (*part, slice(None), slice(None))[:2]
        if self.is_transposed:
            wanted, columns = columns, wanted
        rows: Index
        if isinstance(self.rows, range) and isinstance(wanted, slice):
            rows = slice(self.rows[wanted].start, self.rows[wanted].stop)
        else:
            rows = torch.tensor(self.rows)[wanted]
        tensor = file.load(name, (rows, columns))
        if self.is_transposed:
            tensor = tensor.T.contiguous()
        return tensor.float() + self.shift if self.shift else tensor
