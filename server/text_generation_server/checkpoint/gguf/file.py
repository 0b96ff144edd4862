"""One GGUF file's tensors, under the names that it stores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from text_generation_server.checkpoint.gguf import header
from text_generation_server.checkpoint.gguf.header import DamagedError, GgufHeader
from text_generation_server.checkpoint.storage.base import Header, WeightsFile
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.slicing import Index

_TORCH_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class GgufFile(WeightsFile):
    """Tensors are copied out of the file, which is never mapped, so none of it stays resident."""

    @cached_property
    def header(self) -> GgufHeader:
        with self._explained():
            return header.parse(self.read, self._size(), self.path)

    def headers(self) -> list[Header]:
        """A quantized tensor has its block type for a `dtype`, and a shape in values."""
        tensors = self.header.tensors.values()
        return [Header(self.path, info.name, info.type.name, info.shape) for info in tensors]

    def load(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        """A stack of matrices is indexed as one matrix that has all their rows.

        A quantized tensor comes as uint8 [rows, bytes], and its columns must be whole blocks.
        """
        import torch  # Imported here, so that reading only headers does not need torch.

        info, (rows, columns) = self.header.tensors[name], (*part, slice(None), slice(None))[:2]
        kind, is_vector = info.type, len(info.shape) == 1 and info.type.is_dense
        shape = (*info.shape, 1) if is_vector else info.shape
        row_bytes = kind.row_bytes(shape[-1])
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(math.prod(shape[:-1]))
        else:
            first, stop = int(rows.min()), int(rows.max()) + 1
        tensor = torch.empty(stop - first, row_bytes, dtype=torch.uint8)
        with self._explained():
            self._read_into(tensor.flatten().numpy().data, info.offset + first * row_bytes)
        if kind.is_dense:
            tensor = tensor.view(getattr(torch, _TORCH_TYPES[kind.name]))
        elif isinstance(columns, slice):
            columns = slice(*map(kind.row_bytes, columns.indices(shape[-1])[:2]))
        tensor = tensor[:, columns] if isinstance(rows, slice) else tensor[:, columns][rows - first]
        return tensor.contiguous().flatten() if is_vector else tensor.contiguous()

    def read(self, start: int, stop: int) -> bytes:
        data = bytearray(stop - start)
        with self._explained():
            self._read_into(memoryview(data), start)
        return bytes(data)

    def release(self) -> None:
        """Nothing is held between reads."""

    def _size(self) -> int:
        return self.path.stat().st_size

    def _read_into(self, buffer: memoryview, start: int) -> None:
        with self.path.open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != len(buffer):
                raise DamagedError("it became shorter while it was read")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}") from error
        except DamagedError as error:
            raise self.damaged(error) from error
