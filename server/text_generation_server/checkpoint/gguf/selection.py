"""Chooses one GGUF model among a folder's or a repository's files, by name, as llama.cpp does."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint import files
from text_generation_server.utils.errors import UserError

FORMAT = "gguf"
SUFFIX = ".gguf"
MAGIC = b"GGUF"

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Vision towers, importance matrices and draft models carry the same tags as the model.
# Case matters, as in llama.cpp: `Model-MTP-Q4_K_M.gguf` is a model.
_NOT_THE_MODEL = re.compile(r"^\.|mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-")
_SPLIT = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")
_PIECE = re.compile(r".+\.gguf(-split-[a-z]+|\.part\d+of\d+)")


def split_tag(model_id: str) -> tuple[str, str | None]:
    """Separates `NAME:TAG`, unless the whole is a path that exists."""
    name, _, tag = model_id.rpartition(":")
    is_path = os.path.lexists(os.path.expanduser(model_id))  # noqa: PTH111 (never raises)
    return (name, tag) if name and tag and not is_path else (model_id, None)


def is_gguf_file(path: Path) -> bool:
    """By its name, or else by its contents, since some tools name a file after its hash."""
    if path.suffix == SUFFIX or _PIECE.fullmatch(path.name):
        return os.path.lexists(path) and not path.is_dir()
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def list_names(directory: Path) -> set[str]:
    """Large mixes are in subfolders. Broken links are listed, so that an error can name them."""
    names = files.list_names(directory)
    for pattern in ("*.gguf*", "[!.]*/*.gguf*"):
        paths = (path for path in directory.glob(pattern) if not path.is_dir())
        names.update(path.relative_to(directory).as_posix() for path in paths)
    return names


def has_other_model(names: Collection[str]) -> bool:
    """Whether there is a checkpoint or an adapter for transformers, which only a tag overrides."""
    is_checkpoint = files.CONFIG in names and bool(files.weight_files(names))
    return is_checkpoint or files.ADAPTER_CONFIG in names


def has_only_gguf(names: Collection[str]) -> bool:
    return not has_other_model(names) and bool(_models(names) or any(map(_PIECE.fullmatch, names)))


def choose(names: Collection[str], tag: str | None, place: str) -> list[str]:
    """The files of the model that `tag` names, in order. `place` is where `names` are."""
    if tag is not None and tag in names and tag.endswith(SUFFIX):
        return series(tag, names, place)
    models = _models(names)
    if tag is None:
        matches = next(filter(None, (_tagged(models, each) for each in _DEFAULT_TAGS)), models)
    else:
        matches = _tagged(models, tag)
    if not matches:
        for piece in _tagged(sorted(names), tag) if tag else sorted(names):
            _refuse_piece(piece, place)
        remedy = f"name a tag or a file among {', '.join(models)}" if models else "drop the tag"
        raise UserError(f"{place} has no GGUF model{f' tagged {tag}' if tag else ''}; {remedy}")
    if len(matches if tag else models) > 1:
        logger.info(f"{place} has several GGUF models; using {matches[0]}")
    return series(matches[0], names, place)


def series(name: str, names: Collection[str], place: str) -> list[str]:
    """All the files of the split model that `name` is one of, or else `name` alone."""
    _refuse_piece(name, place)
    members = _members(name)
    if missing := [member for member in members if member not in names]:
        raise UserError(f"{place} lacks {files.some_of(missing)}; fetch all parts of the model")
    return members


def _models(names: Collection[str]) -> list[str]:
    """The first file of each model."""
    found = (name for name in names if name.endswith(SUFFIX))
    own = (name for name in found if not _NOT_THE_MODEL.search(name.rpartition("/")[2]))
    return sorted({_SPLIT.sub(r"\g<stem>-00001-of-\g<count>.gguf", name) for name in own})


def _tagged(names: list[str], tag: str) -> list[str]:
    """A tag is a whole word of the path, so F16 is not BF16."""
    word = re.compile(rf"(^|[-./]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
    return list(filter(word.search, names))


def _members(name: str) -> list[str]:
    match = _SPLIT.fullmatch(name)
    if match is None or not (count := int(match["count"])):
        return [name]
    return [files.shard_name(match["stem"], index + 1, count, SUFFIX) for index in range(count)]


def _refuse_piece(name: str, place: str) -> None:
    if _PIECE.fullmatch(name):
        raise UserError(
            f"{place} has {name}, which is a piece of a GGUF file; "
            "join the pieces with `cat`, and name the result"
        )
