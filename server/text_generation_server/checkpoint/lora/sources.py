"""`--lora-adapters`: which adapters to load, and the names that requests know them by."""

import os
from typing import NamedTuple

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


def _parse_entry(entry: str) -> AdapterSource:
    parts = [part.strip() for part in entry.split("=", 1)]
    location, revision = parts[-1], None
    # Unlike pathlib's methods, these functions never raise.
    if "@" in location and not os.path.isdir(os.path.expanduser(location)):  # noqa: PTH111, PTH112
        location, revision = location.split("@", 1)
    source = AdapterSource(parts[0] if len(parts) == 2 else location, location, revision)
    if "" in source:
        raise UserError(
            f"--lora-adapters has {entry!r}; write ID, ID@REVISION or NAME=PATH, "
            "with commas between adapters"
        )
    return source
