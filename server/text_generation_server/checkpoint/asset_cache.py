"""Files that are derived from a checkpoint and kept between starts.

An entry is a file `KEY-CHECKSUM.json` or a folder `KEY-CHECKSUM`, and each file is written
atomically. So any number of processes may share the cache, and a damaged or unfinished entry is
noticed and made again.
"""

import os
import stat
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar
from uuid import uuid4

from huggingface_hub import constants
from loguru import logger
from xxhash import xxh3_128_hexdigest

from text_generation_server.utils.errors import UserError

Content = TypeVar("Content")
Entry = TypeVar("Entry")


class CacheEntry(NamedTuple):
    path: Path
    content: bytes


def root() -> Path:
    return Path(constants.HF_ASSETS_CACHE).absolute() / "shardline"


def get_or_create(subject: str, key: str, create: Callable[[], bytes]) -> CacheEntry:
    """`subject` is a noun such as "tokenizer", which names the folder and appears in messages."""
    return _get_or_create(subject, key, create, _find, _write)


def get_or_create_folder(subject: str, key: str, create: Callable[[], Mapping[str, bytes]]) -> Path:
    """`create` gives the contents of each file, by its path within the folder."""
    return _get_or_create(subject, key, create, _find_folder, _write_folder)


def checksum(contents: Mapping[str, bytes]) -> str:
    digests = sorted((name, xxh3_128_hexdigest(content)) for name, content in contents.items())
    return xxh3_128_hexdigest(repr(digests).encode())


def _get_or_create(
    subject: str,
    key: str,
    create: Callable[[], Content],
    find: Callable[[Path, str], Entry | None],
    write: Callable[[Path, str, Content], Entry],
) -> Entry:
    usual = root() / f"{subject}s"
    if entry := find(usual, key):
        return entry
    temporary = _temporary_folder(subject)
    if _is_private(temporary) and (entry := find(temporary, key)):
        return entry

    content = create()
    try:
        return write(usual, key, content)
    except OSError as error:
        problem = f"Cannot keep the {subject} in {usual} ({error.strerror})"
    try:
        temporary.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(temporary):
            raise PermissionError(f"others can write to {temporary}")
        entry = write(temporary, key, content)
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
    path = folder / _name(key, content)
    _write_atomically(folder, path, content)
    return CacheEntry(path, content)


def _find_folder(parent: Path, key: str) -> Path | None:
    with suppress(OSError):
        for folder in parent.glob(f"{key}-*"):
            paths = filter(Path.is_file, folder.rglob("*"))
            contents = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
            if folder.name == f"{key}-{checksum(contents)}":
                return folder
    return None


def _write_folder(parent: Path, key: str, contents: Mapping[str, bytes]) -> Path:
    folder = parent / f"{key}-{checksum(contents)}"
    for name, content in contents.items():
        _write_atomically(parent, folder / name, content)
    return folder


def _write_atomically(scratch: Path, path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = scratch / f".{uuid4().hex}"
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
