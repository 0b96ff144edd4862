"""Keeps models and builds between runs. An entry is either complete or absent."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.commands import progress


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardline"


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty directory, removed afterwards. It is on the cache's disk: /tmp may be in memory."""
    root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=root()) as directory:
        yield Path(directory)


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The entry `name`. If it is absent, `make` must create the path that it is given.

    That path is alone in a scratch directory, which `make` may use for its intermediate files.
    If several processes ask at once, one makes the entry and the others wait for it.
    """
    entry = root() / name
    if entry.exists():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with entry.with_name(f".{entry.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            progress.print(f"Making {entry}")
            with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=entry.parent) as parent:
                staged = Path(parent) / entry.name
                make(staged)
                staged.rename(entry)
    return entry
