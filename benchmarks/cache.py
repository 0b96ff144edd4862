"""Keeps models and builds between runs. An entry is either complete or absent."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.commands import progress


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardline"


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The entry `name`. If it is absent, `make` must create the path that it is given.

    That path is alone in a scratch directory, which `make` may use for its intermediate files.
    """
    entry = root() / name
    if not entry.exists():
        progress.print(f"Making {entry}")
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=entry.parent) as scratch:
            staged = Path(scratch) / entry.name
            make(staged)
            staged.rename(entry)
    return entry
