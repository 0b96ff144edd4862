"""Safetensors files on this machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from text_generation_server.checkpoint.storage.base import Header, WeightsFile, copy_part
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.slicing import Index


class SafetensorsFile(WeightsFile):
    """Tensors are copied out with `pread`, so their memory is returned when they are dropped.

    Pages of a mapped file would stay resident beside the backend's repacked copy. A slice of a
    tensor is copied from a temporary mapping, so that only the pages with that slice are read.
    """

    def __init__(self, path: Path, local_path: Path | None = None) -> None:
        """`local_path` holds the bytes if `path`, which errors show, is not on this machine."""
        super().__init__(path)
        self._local_path = local_path or path
        self._by_framework: dict[str, Any] = {}

    def headers(self) -> list[Header]:
        """Lists the tensors in the order in which they are stored."""
        with self._explained():
            file = self._open("np")
            views = {name: file.get_slice(name) for name in file.offset_keys()}
        return [
            Header(self.path, name, view.get_dtype(), tuple(view.get_shape()))
            for name, view in views.items()
        ]

    def load(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        with self._explained():
            if part:  # With `pread`, safetensors reads a whole tensor for any slice of it.
                mapped: Any = safe_open(self._local_path, "pt", backend="mmap")
                return copy_part(mapped.get_tensor(name), part)
            tensor: Tensor = self._open("pt").get_tensor(name)
            return tensor

    def integer(self, name: str) -> int:
        with self._explained():
            return int(self._open("np").get_tensor(name).item())

    def release(self) -> None:
        self._by_framework.clear()

    def _open(self, framework: str) -> Any:
        if framework not in self._by_framework:
            self._by_framework[framework] = safe_open(self._local_path, framework, backend="pread")
        return self._by_framework[framework]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error}") from error
        except SafetensorError as error:
            raise self.damaged(error) from error
