"""Finds, downloads and checks a model's files. Only pickled weights make it import torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from text_generation_server.checkpoint import detection, files, index, multimodal
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf import selection
from text_generation_server.checkpoint.gguf.source import GgufSource
from text_generation_server.checkpoint.lora.settings import not_a_model
from text_generation_server.checkpoint.storage import WeightsFile
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.hub import Snapshot

Precheck = Callable[[Config, detection.Quantization | None], None]
Located = tuple[Path, "Snapshot | None"]
"""The directory with the config and tokenizer, and for a Hub model its snapshot."""


@dataclass(frozen=True)
class Repository:
    directory: Path
    """Where the config and tokenizer are. Those of a GGUF model are translated into a cache."""
    sha: str | None
    """The commit, for a model from the Hub."""
    config: Config
    tensors: TensorFiles
    quantization: detection.Quantization | None
    is_multimodal: bool
    """Whether `config` and `tensors` are only the language model of a larger one."""

    @classmethod
    def open(
        cls,
        model_id: str,
        revision: str | None = None,
        quantize: str | None = None,
        precheck: Precheck | None = None,
        download: bool = True,
    ) -> Repository:
        """`model_id` is a directory or a Hub id, with or without `:TAG`, or else a GGUF file.

        `quantize` is a format that it must have.
        `precheck` may refuse the model by its settings, before any weights are downloaded.
        Without `download`, weights that are not cached are read from the Hub by range.
        """
        detection.check_request(quantize)
        override = os.environ.get("WEIGHTS_CACHE_OVERRIDE")
        found = _locate_model(model_id, revision, with_weights=not override)
        if isinstance(found, GgufSource):
            source = _overridden_gguf(found, override) if override else found
            return cls._open_gguf(source, quantize, precheck, download)
        directory, snapshot = found
        if (directory / files.ADAPTER_CONFIG).is_file():
            logger.warning(f"The adapter in {model_id} is applied only if given to --lora-adapters")
        whole = Config.read(directory / files.CONFIG)
        config, is_multimodal = multimodal.text_config(whole), multimodal.is_multimodal(whole)
        declared = detection.declared_quantization(directory, config, quantize)
        if precheck is not None:
            precheck(config, declared)
        if download and snapshot and snapshot.pending:
            from text_generation_server.checkpoint import tokenizer  # It is slow to import.

            tokenizer.require_usable(directory)
        if override:
            weights = _overridden_weights(override)
        else:
            weights = _weights(directory, snapshot, files.MODEL, download)
        tensors = TensorFiles(weights, multimodal.text_name if is_multimodal else str)
        quantization = detection.detect(declared, tensors, quantize)
        sha = snapshot.sha if snapshot else None
        return cls(directory, sha, config, tensors, quantization, is_multimodal)

    @classmethod
    def _open_gguf(
        cls, source: GgufSource, quantize: str | None, precheck: Precheck | None, download: bool
    ) -> Repository:
        from text_generation_server.checkpoint.gguf import opening  # It is slow to import.

        # A file with only F16 tensors is dense, but satisfies `--quantize gguf` too.
        requested = None if quantize == selection.FORMAT else quantize

        def check(directory: Path, config: Config) -> None:
            declared = detection.declared_quantization(directory, config, requested)
            if precheck is not None:
                precheck(config, declared)

        model, directory = opening.open_model(source, check, download)
        declared = detection.declared_quantization(directory, model.config, requested)
        quantization = detection.detect(declared, model.tensors, requested)
        sha = source.snapshot.sha if source.snapshot else None
        return cls(directory, sha, model.config, model.tensors, quantization, is_multimodal=False)


@dataclass(frozen=True)
class AdapterFiles:
    """A LoRA adapter's repository, as PEFT writes it."""

    directory: Path
    sha: str | None
    config: Config
    tensors: TensorFiles

    @classmethod
    def open(cls, adapter_id: str, revision: str | None = None) -> AdapterFiles:
        """`adapter_id` is a directory or a Hub id."""
        directory, snapshot = _locate_adapter(adapter_id, revision)
        config = Config.read(directory / files.ADAPTER_CONFIG)
        weights = _weights(directory, snapshot, files.ADAPTER, download=True)
        return cls(directory, snapshot.sha if snapshot else None, config, TensorFiles(weights))


def _locate_model(model_id: str, revision: str | None, with_weights: bool) -> Located | GgufSource:
    name, tag = selection.split_tag(model_id)
    if not _is_local(name, revision):
        from text_generation_server.checkpoint import hub  # It is slow to import.

        found = hub.open_model(name, revision or "main", tag, with_weights)
        if isinstance(found, GgufSource):
            return found
        return _with_config(name, revision, files.MODEL, found)
    if name and (source := GgufSource.at(_expanded(name), tag)):
        return source
    if not _is_directory(name):
        raise UserError(
            f"{name!r} is not a directory or a GGUF file; "
            f"name a .gguf file, or the directory that has {files.CONFIG}"
        )
    return _with_config(name, revision, files.MODEL)


def _locate_adapter(name: str, revision: str | None) -> Located:
    contents = files.ADAPTER
    if not _is_local(name, revision):
        from text_generation_server.checkpoint import hub  # It is slow to import.

        snapshot = hub.open_snapshot(name, revision or "main", contents, with_weights=True)
        return _with_config(name, revision, contents, snapshot)
    if not _is_directory(name):
        raise UserError(f"{name!r} is not a directory; name the one that has {contents.config}")
    return _with_config(name, revision, contents)


def _is_local(name: str, revision: str | None) -> bool:
    """Whether `name` is meant as a path, which need not exist."""
    is_file_name = name.endswith(selection.SUFFIX) and name.count("/") != 1
    if not (os.path.lexists(_expanded(name)) or name.startswith(("/", ".", "~")) or is_file_name):
        return False
    if revision is not None:
        logger.warning(f"--revision {revision} has no effect on a local directory or file")
    return True


def _with_config(
    name: str, revision: str | None, contents: files.Contents, snapshot: Snapshot | None = None
) -> Located:
    directory = snapshot.directory if snapshot else _expanded(name)
    if snapshot is None:
        files.refuse_broken_links(directory, contents)
    names = files.list_names(directory)
    if contents.is_mistaken_adapter(names):
        raise not_a_model(name, revision, Config.read(directory / files.ADAPTER_CONFIG))
    if contents.config not in names:
        raise UserError(f"{name} has no {contents.config}; name what `save_pretrained` wrote")
    return directory, snapshot


def _weights(
    directory: Path, snapshot: Snapshot | None, contents: files.Contents, download: bool
) -> Sequence[Path | WeightsFile]:
    if snapshot and download:
        snapshot.download_weights()
    remote = snapshot.remote_weights() if snapshot and not download else {}
    remedy = "fetch them, from another revision if this one has none"
    present = index.current_names(directory, {*files.list_names(directory), *remote})
    names = contents.require_weights(present, str(directory), remedy)
    return [remote.get(name, directory / name) for name in names]


def _overridden_weights(override: str) -> Sequence[Path | WeightsFile]:
    directory, place = _expanded(override), f"WEIGHTS_CACHE_OVERRIDE ({override})"
    if not directory.is_dir():
        raise UserError(f"{place} is not a directory; correct or unset it")
    names = index.current_names(directory, files.list_names(directory))
    weights = files.MODEL.require_weights(names, place, "put them there, or unset it")
    return [directory / name for name in weights]


def _overridden_gguf(source: GgufSource, override: str) -> GgufSource:
    """The same files, in the flat directory of WEIGHTS_CACHE_OVERRIDE."""
    snapshot = replace(source.snapshot, pending=()) if source.snapshot else None
    return GgufSource(_expanded(override), [path.name for path in source.paths], snapshot)


def _is_directory(name: str) -> bool:
    return bool(name) and os.path.isdir(_expanded(name))  # noqa: PTH112 (never raises)


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
