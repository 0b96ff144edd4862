"""Opens a GGUF model, and makes every check that needs no weights before it downloads them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint import tokenizer
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf import assets
from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.checkpoint.gguf.source import GgufSource

Check = Callable[[Path, Config], object]


def open_model(source: GgufSource, check: Check, download: bool) -> tuple[GgufModel, Path]:
    """The model, and a folder with its config and tokenizer. `check` may refuse those."""
    snapshot = source.snapshot
    if snapshot is None or not snapshot.pending:
        return _checked(GgufModel(source.paths), source, check)
    from text_generation_server.checkpoint import hub  # It is slow to import.

    try:
        remote = hub.remote_files(snapshot)
    except hub.NoRangesError:
        if not download:
            raise
        logger.warning("The Hub's mirror sends only whole files, so none can be checked beforehand")
    else:
        parts = [remote.get(name, source.folder / name) for name in source.names]
        model, directory = _checked(GgufModel(parts), source, check)
        if not download:
            return model, directory
        tokenizer.require_usable(directory)
    snapshot.download_weights()
    return _checked(GgufModel(source.paths), source, check)


def _checked(model: GgufModel, source: GgufSource, check: Check) -> tuple[GgufModel, Path]:
    directory = assets.directory(model.first_file, model.config, source)
    check(directory, model.config)
    return model, directory
