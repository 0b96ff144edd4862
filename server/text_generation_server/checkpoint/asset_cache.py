"""JSON files that are derived from a checkpoint and kept between starts.

An entry is named `KEY-CHECKSUM.json` and written atomically. So any number of processes may share
the cache, and a damaged entry is noticed and made again.
"""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from huggingface_hub import constants
from loguru import logger
from xxhash import xxh3_128_hexdigest

from text_generation_server.utils.errors import UserError


class CacheEntry(NamedTuple):
    path: Path
    content: bytes


def get_or_create(subject: str, key: str, create: Callable[[], bytes]) -> CacheEntry:
    """`subject` is a noun such as "tokenizer", which names the folder and appears in messages."""
    usual = Path(constants.HF_ASSETS_CACHE).absolute() / "shardline" / f"{subject}s"
    if entry := _find(usual, key):
        return entry
    temporary = _temporary_folder(subject)
    if _is_private(temporary) and (entry := _find(temporary, key)):
        return entry

    content = create()
    try:
        return _write(usual, key, content)
    except OSError as error:
        problem = f"Cannot keep the {subject} in {usual} ({error.strerror})"
    try:
        temporary.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(temporary):
            raise PermissionError(f"others can write to {temporary}")
        entry = _write(temporary, key, content)
    except OSError as error:
        raise UserError(
            f"{problem} or in a temporary folder ({error}); "
            "set HF_ASSETS_CACHE to a directory that can be written"
        ) from error
    logger.info(f"{problem}, so it is in {temporary}")
    return entry


def _temporary_folder(subject: str) -> Path:
    try:
        return Path(tempfile.gettempdir()) / f"shardline-{subject}s-{os.getuid()}"
    except FileNotFoundError as error:
        raise UserError(
            f"Preparing the {subject} needs a temporary folder; set TMPDIR to a writable one"
        ) from error


def _is_private(folder: Path) -> bool:
    """The temporary folder's name is predictable, so another user may have created it first."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return is_own and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _name(key: str, content: bytes) -> str:
    return f"{key}-{xxh3_128_hexdigest(content)}.json"


def _find(folder: Path, key: str) -> CacheEntry | None:
    with suppress(OSError):
        for path in folder.glob(f"{key}-*.json"):
            if path.name == _name(key, content := path.read_bytes()):
                return CacheEntry(path, content)
    return None


def _write(folder: Path, key: str, content: bytes) -> CacheEntry:
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f".{uuid4().hex}"
    try:
        unfinished.write_bytes(content)
        return CacheEntry(unfinished.replace(folder / _name(key, content)), content)
    finally:
        unfinished.unlink(missing_ok=True)
