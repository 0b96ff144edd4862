"""`--lora-adapters`: which adapters to load, and the names that requests know them by."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.checkpoint.repository import AdapterFiles
from text_generation_server.utils.errors import UserError

# TGI's clients send this name to mean the base model.
_ANY_MODEL = "tgi"


class AdapterSource(NamedTuple):
    name: str
    location: str
    """A directory or a Hub id."""
    revision: str | None = None


def parse(text: str | None, model_id: str) -> list[AdapterSource]:
    """Entries are `[NAME=]LOCATION[@REVISION]`, and a location is its own name by default."""
    sources: dict[str, AdapterSource] = {}
    for entry in filter(None, map(str.strip, (text or "").split(","))):
        source = _parse_entry(entry)
        if source.name in (*sources, model_id, _ANY_MODEL):
            holder = "another adapter" if source.name in sources else "the base model"
            raise UserError(
                f"--lora-adapters has {entry}, but {source.name} is the name of {holder}; "
                f"write NAME={entry.split('=', 1)[-1]} with a name of its own"
            )
        sources[source.name] = source
    return list(sources.values())


def fetch(location: str, revision: str | None) -> str | None:
    """Downloads an adapter that is on the Hub, and returns its commit. A directory has none."""
    if _is_directory(location):
        return None
    # The cache names a snapshot's directory after its commit.
    return AdapterFiles.open(location, revision).directory.name


def open_all(
    sources: Sequence[AdapterSource], pinned: Callable[[str, str | None], str | None]
) -> list[Adapter]:
    """`pinned` maps a location and its requested revision to the revision to open."""
    return [
        Adapter.open(name, location, pinned(location, revision))
        for name, location, revision in sources
    ]


def _is_directory(location: str) -> bool:
    return os.path.isdir(os.path.expanduser(location))  # noqa: PTH111, PTH112 (never raise)


def _parse_entry(entry: str) -> AdapterSource:
    parts = [part.strip() for part in entry.split("=", 1)]
    location, revision = parts[-1], None
    if "@" in location and not _is_directory(location):
        location, revision = location.split("@", 1)
    source = AdapterSource(parts[0] if len(parts) == 2 else location, location, revision)
    if "" in source:
        raise UserError(
            f"--lora-adapters has {entry!r}; write ID, ID@REVISION or NAME=PATH, "
            "with commas between adapters"
        )
    return source
