"""Converted tokenizers on disk, a folder for each. Any number of processes may share them."""

import json
import os
import stat
import tempfile
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from huggingface_hub import constants
from loguru import logger

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.tokenizer_conversion import SETTINGS, Converted, Remark
from text_generation_server.utils.errors import UserError

_RECORD = "conversion.json"
"""Written last, with a digest of the other files: an entry that is not whole is made again."""


class Entry(NamedTuple):
    folder: Path
    remarks: list[Remark]


def find(key: str) -> Entry | None:
    if entry := _read(_usual_root() / key):
        return entry
    root = _temporary_root()
    return _read(root / key) if _is_private(root) else None


def store(key: str, converted: Converted) -> Entry:
    usual, root = _usual_root(), _temporary_root()
    try:
        return _write(usual / key, converted)
    except OSError as error:
        problem = f"Cannot keep the tokenizer in {usual} ({error.strerror})"
    try:
        root.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(root):
            raise PermissionError(f"others can write to {root}")
        entry = _write(root / key, converted)
    except OSError as error:
        raise UserError(
            f"{problem} or in a temporary folder ({error}); "
            "set HF_ASSETS_CACHE to a directory that can be written"
        ) from error
    logger.info(f"{problem}, so it is in {root}")
    return entry


def _usual_root() -> Path:
    return Path(constants.HF_ASSETS_CACHE).absolute() / "shardline" / "tokenizers"


def _temporary_root() -> Path:
    try:
        return Path(tempfile.gettempdir()) / f"shardline-tokenizers-{os.getuid()}"
    except FileNotFoundError as error:
        raise UserError(
            "Preparing the tokenizer needs a temporary folder; set TMPDIR to a writable one"
        ) from error


def _is_private(folder: Path) -> bool:
    """Its name can be guessed, so another user may have made it first."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return is_own and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(folder: Path) -> Entry | None:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        return Entry(folder, record["remarks"]) if record["digest"] == _digest(folder) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _write(folder: Path, converted: Converted) -> Entry:
    folder.mkdir(parents=True, exist_ok=True)
    _replace(folder / files.TOKENIZER, converted.tokenizer)
    _replace(folder / SETTINGS, json.dumps(converted.settings))
    record = {"digest": _digest(folder), "remarks": converted.remarks}
    _replace(folder / _RECORD, json.dumps(record))
    return Entry(folder, converted.remarks)


def _digest(folder: Path) -> str:
    digest = blake2b(digest_size=16)
    for name in (files.TOKENIZER, SETTINGS):
        digest.update((folder / name).read_bytes())
    return digest.hexdigest()


def _replace(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{uuid4().hex}")
    try:
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
