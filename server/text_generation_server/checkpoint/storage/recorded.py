"""A weights file that keeps a digest of every tensor read from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from xxhash import xxh3_128

from text_generation_server.checkpoint.storage.base import Header, WeightsFile
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.slicing import Index

File = TypeVar("File", bound=WeightsFile, covariant=True)


class Identity(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """The ctime, which every write changes, even one that restores the mtime."""


class RecordedFile(WeightsFile, Generic[File]):
    """Hashes each tensor as it is returned, so fingerprinting reads nothing a second time."""

    def __init__(self, path: Path, opener: Callable[[Path], File]) -> None:
        super().__init__(path)
        self.digests: list[bytes] = []
        """Each read adds a digest of the tensor's name, slice, dtype, shape and values."""
        self._opener = opener
        self.identity = _identity(path)
        """As of just before the file was opened."""
        self._has_cached_reads = False
        self.file = opener(path)
        # Maps a digest to a function that repeats that read on another file and hashes it.
        self._unchecked: dict[bytes, Callable[[WeightsFile], bytes]] = {}

    def headers(self) -> list[Header]:
        return self.file.headers()

    def load(self, name: str, part: Sequence[Index] = ()) -> Tensor:
        tensor = self.file.load(name, part)
        self._record(_tensor_digest(name, part, tensor), partial(_load_digest, name, part))
        return tensor

    def integer(self, name: str) -> int:
        value = self.file.integer(name)
        self._record(
            _integer_digest(name, value), lambda file: _integer_digest(name, file.integer(name))
        )
        return value

    def release(self) -> None:
        self.file.release()

    def count_as_read(self, digests: Sequence[bytes]) -> None:
        """Adds the reads of an earlier start, when the file had the same `identity`."""
        self.digests.extend(digests)
        self._has_cached_reads = True

    def is_as_opened(self) -> bool:
        return _identity(self.path) == self.identity

    def has_changed(self) -> bool:
        """Whether the file now differs from anything that was read since the last call.

        It is read again only if it has been written, replaced or touched since it was opened.
        """
        reads, self._unchecked = self._unchecked, {}
        if self.is_as_opened():
            return False
        if self._has_cached_reads:  # Those cannot be repeated.
            return True
        current = self._opener(self.path)
        try:
            return any(repeat(current) != digest for digest, repeat in reads.items())
        except (UserError, LookupError):  # The file is gone or half written, or lacks a tensor.
            return True

    def _record(self, digest: bytes, repeat: Callable[[WeightsFile], bytes]) -> None:
        self.digests.append(digest)
        self._unchecked[digest] = repeat


def _identity(path: Path) -> Identity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Identity(
        status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def _load_digest(name: str, part: Sequence[Index], file: WeightsFile) -> bytes:
    return _tensor_digest(name, part, file.load(name, part))


def _tensor_digest(name: str, part: Sequence[Index], tensor: Tensor) -> bytes:
    """Hashes `part` too, or two experts stored in one tensor could be swapped unnoticed."""
    digest = xxh3_128(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    for index in part:
        digest.update(repr(index).encode() if isinstance(index, slice) else _bytes(index))
    digest.update(_bytes(tensor))
    return digest.digest()


def _bytes(tensor: Tensor) -> memoryview:
    import torch  # Imported here, so that reading only headers does not need torch.

    # `flatten` may leave a tensor of at most one element with a stride that `view` refuses.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _integer_digest(name: str, value: int) -> bytes:
    return xxh3_128(f"{name} {value}".encode()).digest()
