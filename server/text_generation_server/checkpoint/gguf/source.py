"""Where the files of one GGUF model are."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from text_generation_server.checkpoint.gguf import selection
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.hub import Snapshot


@dataclass(frozen=True)
class GgufSource:
    folder: Path
    names: list[str]
    """The model's files within `folder`, in order."""
    snapshot: Snapshot | None = None
    """For a model from the Hub. Its pending files are not in `folder` yet."""

    @classmethod
    def at(cls, path: Path, tag: str | None) -> GgufSource | None:
        """The model that a local path names, or None if it names no GGUF model."""
        if selection.is_gguf_file(path):
            if tag is not None:
                raise UserError(f"{path} is a single model, so drop the tag :{tag}")
            return cls(path.parent, selection.series(path.name, _siblings(path), str(path.parent)))
        if not os.path.isdir(path):  # noqa: PTH112 (never raises)
            return None
        names = selection.list_names(path)
        if tag is None and not selection.has_only_gguf(names):
            return None
        return cls(path, selection.choose(names, tag, str(path)))

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]


def _siblings(path: Path) -> set[str]:
    return {path.name, *(each.name for each in path.parent.glob(f"*{selection.SUFFIX}"))}
