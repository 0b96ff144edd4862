"""Finds and stores entries in a folder that any number of processes share.

A finished file is never written again, only replaced or unlinked, which leaves its mappings as they
are. A process holds a shared lock on each file that it maps, which exempts the file from eviction.
"""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil

from text_generation_server._kernels import Arena
from text_generation_server.backends.weight_cache import file, huge_pages
from text_generation_server.backends.weight_cache.file import UnusableError
from text_generation_server.backends.weight_cache.keys import Key
from text_generation_server.utils.cache_folder import CacheFolder

# The start of each type's name. FUSE may be anything, and most often is a bucket.
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "ceph", "glusterfs", "lustre", "gpfs", "beegfs", "wekafs"),
    *("afs", "9p", "virtiofs", "fuse"),
)


class Found(NamedTuple):
    arena: Arena
    index_position: int
    why_copied: str | None
    """None if the arena maps the file."""


class Folder:
    def __init__(self, path: Path, limit: int) -> None:
        self._files = CacheFolder(path, limit)
        self.path = self._files.path
        self._ignores_page_size = huge_pages.is_sharing_forced()

    def find(self, key: Key, threads: int) -> Found:
        with self._files.open(key.name) as stored:
            _hold(stored)
            why_copied = self._why_not_mapped(stored)
            arena, index = file.read(stored, key, threads, copies=why_copied is not None)
        with suppress(OSError):  # The disk may be read-only.
            self._files.touch(key.name)
        return Found(arena, index, why_copied)

    def store(self, key: Key, arena: Arena, index: int) -> str | None:
        """Writes an entry, and moves `arena` into the file's pages or else returns why not."""
        footer = file.footer(key, arena, index)
        # Replicas that start together write in turn, so that all end up with the first one's file.
        with self._files.lock(".writer"):
            if not self._has(key, footer):
                with self._files.create(key.name, arena.size + len(footer)) as unfinished:
                    file.write(unfinished, arena, footer)
            with self._files.open(key.name) as stored:
                if file.read_footer(stored) != footer:
                    raise UnusableError("another process has replaced the file")
                if (why_not := self._why_not_mapped(stored)) is None:
                    _hold(stored)
                    arena.move_to(stored)
                return why_not

    def _why_not_mapped(self, stored: BinaryIO) -> str | None:
        if (kind := _file_system_of(self.path)).startswith(_NETWORK_FILE_SYSTEMS):
            return (
                f"on {kind}, another machine could remove the file while it is mapped; "
                "put --weight-cache-dir on a local disk"
            )
        if not self._ignores_page_size and huge_pages.is_slower_mapped(stored.fileno()):
            return (
                "the file is not cached in huge pages, so a private copy decodes faster; "
                f"{huge_pages.SHARING_VARIABLE}=always maps it, which saves memory among replicas"
            )
        return None

    def _has(self, key: Key, footer: bytes) -> bool:
        with suppress(OSError, UnusableError), self._files.open(key.name) as stored:
            if file.read_footer(stored) == footer:
                file.read(stored, key, threads=1, copies=False)
                return True
        return False


def _file_system_of(path: Path) -> str:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((str(kinds[each]) for each in (path, *path.parents) if each in kinds), "")


def _hold(stored: BinaryIO) -> None:
    """The lock outlives the descriptor: it is released with the last mapping made through it."""
    with suppress(OSError):
        fcntl.flock(stored, fcntl.LOCK_SH | fcntl.LOCK_NB)
