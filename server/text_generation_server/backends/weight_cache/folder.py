"""Finds and stores entries in a folder that any number of processes share.

A finished file is never written again, only replaced or unlinked, which leaves its mappings as they
are. A process holds a shared lock on each file that it maps, which exempts the file from eviction.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from text_generation_server._kernels import Arena
from text_generation_server.backends.weight_cache import file, huge_pages
from text_generation_server.backends.weight_cache.file import UnusableError
from text_generation_server.backends.weight_cache.keys import Key
from text_generation_server.utils.cache_folder import CacheFolder

_SHARE_OF_DISK = 0.5
"""Of the space that is free or already the cache's. Downloads must find room too."""


class Found(NamedTuple):
    arena: Arena
    index_position: int
    is_mapped: bool


class Folder:
    def __init__(self, path: Path, limit: int) -> None:
        self._files, self._limit = CacheFolder(path, limit), limit
        self.path = self._files.path
        self._always_maps = huge_pages.is_sharing_forced()

    def find(self, key: Key, threads: int) -> Found:
        with self._files.open(key.name) as stored:
            _hold(stored.fileno())
            maps = self._maps(stored)
            found = Found(*file.read(stored, key, threads, copies=not maps), maps)
        with suppress(OSError):  # The disk may be read-only.
            self._files.touch(key.name)
        return found

    def store(self, key: Key, arena: Arena, index: int) -> bool:
        """Writes an entry, unless a replica just has. Returns whether `arena` now maps the file."""
        footer = file.footer(key, arena, index)
        with self._turn():
            if not self._has(key, footer):
                self._files.remove(key.name)
                self._fit_limit(size := arena.size + len(footer))
                with self._files.create(key.name, size) as unfinished:
                    file.write(unfinished, arena, footer)
            with self._files.open(key.name) as stored:
                if file.read_footer(stored) != footer:
                    raise UnusableError("another process has replaced the file")
                if maps := self._maps(stored):
                    _hold(stored.fileno())
                    arena.move_to(stored.fileno())
                return maps

    def _maps(self, stored: BinaryIO) -> bool:
        return self._always_maps or not huge_pages.is_slower_mapped(stored.fileno())

    def _has(self, key: Key, footer: bytes) -> bool:
        with suppress(OSError, UnusableError), self._files.open(key.name) as stored:
            if file.read_footer(stored) == footer:
                file.read(stored, key, threads=1, copies=False)
                return True
        return False

    def _fit_limit(self, size: int) -> None:
        """Lowers the folder's limit to what the disk can spare."""
        spare = int(_SHARE_OF_DISK * (shutil.disk_usage(self.path).free + self._files.size()))
        if size > self._limit:
            raise UnusableError(f"they take {_gib(size)}, and the limit is {_gib(self._limit)}")
        if size > spare:
            raise UnusableError(f"they take {_gib(size)}, and the disk can spare {_gib(spare)}")
        self._files.max_bytes = min(self._limit, spare)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Replicas that start together write in turn, so that all end up with the first's file."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path / ".turn", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _hold(descriptor: int) -> None:
    """The lock outlives the descriptor: it is released with the last mapping made through it."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _gib(size: int) -> str:
    return f"{size / 2**30:.3g} GiB"
