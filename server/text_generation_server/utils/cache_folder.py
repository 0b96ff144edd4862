"""A private folder of cache files with a limit on their size, which processes may share.

Files appear atomically, and those with the oldest modification time are evicted first, unless a
reader has locked them. Nothing is synced to the disk, so after a power cut a file may hold
anything: its reader must check it.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import EBUSY, EFBIG, ENOSPC, EPERM
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

# The folder may hold other files, which are neither counted nor removed.
_SUFFIX = ".cache"
_UNFINISHED_SUFFIX = ".unfinished-cache"
# This file is the writers' lock. It holds an upper bound of the size, so that few writes must scan.
_USAGE = ".usage"
# An eviction frees this much more of the limit than it must, so that the next writes need none.
EVICTION_SLACK = 1 / 16
# Of the space that is free or already the folder's. Downloads and logs must find room too.
_SHARE_OF_DISK = 0.5


class CacheFolder:
    """Every method may raise `OSError`, and may be called from any thread."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        """Creates the folder, or takes away the access that others have to it.

        It must belong to one cache alone, so pass a subfolder of the one that the user names.
        """
        self.path, self.max_bytes = path.absolute(), max_bytes
        self._limit = 0
        """`max_bytes`, or less on a small disk, as of the last scan. 0 asks for a scan."""
        self._make_private()

    def open(self, name: str) -> BinaryIO:
        """Opens a file for reading, unless another user may have written it."""
        with ExitStack() as on_error:
            file = on_error.enter_context(open(self._path_of(name), "rb", 0, opener=_open_private))
            status = os.fstat(file.fileno())
            is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
            if not is_own or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError(EPERM, "another user may have written it", file.name)
            on_error.pop_all()
        return file

    def contains(self, name: str) -> bool:
        return os.access(self._path_of(name), os.F_OK)

    def touch(self, name: str, time_ns: int | None = None) -> None:
        """Marks a file as used, now or at the given time."""
        if time_ns is None:
            os.utime(self._path_of(name))
        else:
            os.utime(self._path_of(name), ns=(time_ns, time_ns))

    def remove(self, name: str) -> None:
        Path(self._path_of(name)).unlink(missing_ok=True)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[BinaryIO]:
        """Makes room for a file of `size` bytes, which gets its name if the block succeeds.

        The file starts as that many zeros. It may be truncated, but must not grow. A file of the
        same name stays until it is replaced, and nothing is evicted if there can be no room.
        """
        if size > self.max_bytes:
            raise OSError(EFBIG, f"{size} bytes are more than the limit of {self.max_bytes}")
        unfinished = self.path / f"{uuid4().hex}{_UNFINISHED_SUFFIX}"
        with ExitStack() as stack:
            with self._reserve(name, size):
                file = stack.enter_context(open(unfinished, "xb+", opener=_open_private))
                stack.callback(unfinished.unlink, missing_ok=True)
                # The lock tells a file that is being written from one whose writer was killed.
                fcntl.flock(file, fcntl.LOCK_EX)
                file.truncate(size)
            try:
                yield file
                file.flush()
            except OSError:
                self._limit = 0  # Other programs may have filled the disk since the last scan.
                raise
            unfinished.replace(self._path_of(name))

    @contextmanager
    def lock(self, name: str) -> Iterator[BinaryIO]:
        """Holds an exclusive lock on the file of this name, which it creates if need be."""
        if not self.path.exists():
            self._make_private()
        with open(self.path / name, "rb+", 0, opener=_open_or_create) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}{_SUFFIX}"  # A `Path` would cost more than the system call.

    def _make_private(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if stat.S_ISLNK(status.st_mode):
            raise PermissionError(EPERM, "it is a symbolic link", str(self.path))
        # A sticky folder such as /tmp is meant to be shared, even if root runs the server.
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
            raise PermissionError(EPERM, "it is shared, or belongs to another user", str(self.path))
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            self.path.chmod(status.st_mode & stat.S_IRWXU)

    @contextmanager
    def _reserve(self, name: str, size: int) -> Iterator[None]:
        """Counts `size` more bytes. No other writer scans the folder until the block ends."""
        with self.lock(_USAGE) as usage:
            used = int.from_bytes(usage.read(8))
            if not 0 < used <= self._limit - size:
                used = self._evict_for(Path(self._path_of(name)), size)
            os.pwrite(usage.fileno(), (used + size).to_bytes(8), 0)
            yield

    def _evict_for(self, target: Path, size: int) -> int:
        """Makes room for `target` to have `size` bytes, and returns how many the files take."""
        used = 0
        # A file that is renamed during the scan may be missed, so the unfinished ones go first.
        for _, taken, path in self._files(_UNFINISHED_SUFFIX):
            if _is_locked(path):
                used += taken
            else:
                path.unlink(missing_ok=True)
        finished = sorted(self._files(_SUFFIX))
        used += sum(taken for _, taken, _ in finished)
        spare = int(_SHARE_OF_DISK * (shutil.disk_usage(self.path).free + used))
        self._limit = limit = min(self.max_bytes, spare)
        if size > spare:
            raise OSError(ENOSPC, f"{size} bytes are more than the {spare} that the disk can spare")

        needed = used + size - sum(taken for _, taken, path in finished if path == target)
        if needed <= limit:
            return used
        evicted, freed, is_some_locked = [], 0, False
        for _, taken, path in finished:
            if needed - freed <= limit * (1 - EVICTION_SLACK):
                break
            if path == target:
                continue
            if _is_locked(path):
                is_some_locked = True
            else:
                evicted.append(path)
                freed += taken
        if is_some_locked and needed - freed > limit:
            raise OSError(EBUSY, f"files in use take too much of the {limit} bytes allowed")
        for path in evicted:
            path.unlink(missing_ok=True)
        return used - freed

    def _files(self, suffix: str) -> Iterator[tuple[int, int, Path]]:
        """Each regular file's modification time, size and path."""
        for path in self.path.glob(f"*{suffix}"):
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    yield status.st_mtime_ns, status.st_size, path


def _open_private(path: str, flags: int) -> int:
    """Follows no link, and does not wait if the name is a pipe's."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _open_or_create(path: str, flags: int) -> int:
    return _open_private(path, flags | os.O_CREAT)


def _is_locked(path: Path) -> bool:
    try:
        with open(path, "rb+", 0, opener=_open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, PermissionError):
        pass  # It is gone, or is nothing that `open` would accept.
    return False
