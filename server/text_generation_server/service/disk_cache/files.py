"""The files of one pool: one for each block, or for each checkpoint of the recurrent state."""

import errno
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from typing import BinaryIO, NamedTuple

from loguru import logger

from text_generation_server import _kernels
from text_generation_server.backends.cache import Cache
from text_generation_server.utils.cache_folder import CacheFolder

# These say nothing about the file, which may be read at the next attempt.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SECONDS_BETWEEN_WARNINGS = 60


class Entry(NamedTuple):
    """A file, and the block or state that has its contents in memory."""

    key: str
    number: int


class Warnings:
    """A failing disk fails for every file, so this logs one problem a minute."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def log(self, problem: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _SECONDS_BETWEEN_WARNINGS
            logger.warning(problem)


class PoolFiles:
    """No method raises for a fault of the disk. A pool without layers has every key and no file."""

    def __init__(
        self, folder: CacheFolder, kind: str, layers: Sequence[Cache], warnings: Warnings
    ) -> None:
        self._folder, self._kind, self._warnings = folder, kind, warnings
        self._pool = _kernels.CachePool(layers)
        self.file_bytes = self._pool.file_bytes if layers else 0

    def contains(self, key: str) -> bool:
        return not self.file_bytes or self._folder.contains(self._name(key))

    def touch(self, key: str, time_ns: int) -> bool:
        """Marks a file as used, and returns whether it is there."""
        with suppress(OSError):
            if self.file_bytes:
                self._folder.touch(self._name(key), time_ns)
            return True
        return self.contains(key)  # The disk may be read-only.

    def write(self, entry: Entry, time_ns: int) -> bool:
        name = self._name(entry.key)
        try:
            with self._folder.create(name, self.file_bytes) as file:
                self._pool.write(entry.number, name.encode(), file)
        except OSError as error:
            self._warnings.log(f"Cannot save a prefix in {self._folder.path}: {error}")
            return False
        return self.touch(entry.key, time_ns)

    def read(self, run: Sequence[Entry]) -> list[str]:
        """Loads one of `runs`, and returns the keys that failed. Damaged files are removed."""
        if not self.file_bytes:
            return []
        with ExitStack() as stack:
            files = [self._open(entry.key, stack) for entry in run]
            pairs = zip(run, files, strict=True)
            return [entry.key for entry, file in pairs if not (file and self._read(entry, file))]

    def _open(self, key: str, stack: ExitStack) -> BinaryIO | None:
        try:
            file = stack.enter_context(self._folder.open(self._name(key)))
            # The disk then reads the later files of the run while the first are copied.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
        except FileNotFoundError:
            return None  # It has just been evicted.
        except OSError as error:
            self._discard(key, error)
            return None
        return file

    def _read(self, entry: Entry, file: BinaryIO) -> bool:
        try:
            self._pool.read(entry.number, self._name(entry.key).encode(), file)
        except OSError as error:
            self._discard(entry.key, error)
            return False
        return True

    def _discard(self, key: str, error: OSError) -> None:
        name = self._name(key)
        if error.errno in _SHORTAGES:
            self._warnings.log(f"Cannot read {name} in {self._folder.path} for now: {error}")
            return
        self._warnings.log(f"Discarding {name} in {self._folder.path}, to compute it: {error}")
        with suppress(OSError):
            self._folder.remove(name)

    def _name(self, key: str) -> str:
        return f"{key}.{self._kind}"


def runs(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """The KV cache keeps a run of blocks on the same huge pages. One thread loads a whole run,
    since two that touch a new page at once would both have to clear it."""
    in_memory_order = sorted(entries, key=lambda entry: entry.number)
    for _, run in groupby(in_memory_order, key=lambda entry: entry.number // _kernels.RUN_BLOCKS):
        yield list(run)
