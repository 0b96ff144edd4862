"""Finds, downloads and checks a model's files. Only pickled weights make it import torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from text_generation_server.checkpoint import detection, files, index, multimodal
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.lora.settings import not_a_model
from text_generation_server.checkpoint.storage import WeightsFile
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.hub import Snapshot

Precheck = Callable[[Config, detection.Quantization | None], None]


@dataclass(frozen=True)
class Repository:
    directory: Path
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
        """`model_id` is a directory or a Hub id, and `quantize` a format that it must have.

        `precheck` may refuse the model by its settings, before any weights are downloaded.
        Without `download`, weights that are not cached are read from the Hub by range.
        """
        detection.check_request(quantize)
        override = os.environ.get("WEIGHTS_CACHE_OVERRIDE")
        directory, snapshot = _locate(model_id, revision, files.MODEL, with_weights=not override)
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
        directory, snapshot = _locate(adapter_id, revision, files.ADAPTER, with_weights=True)
        config = Config.read(directory / files.ADAPTER_CONFIG)
        weights = _weights(directory, snapshot, files.ADAPTER, download=True)
        return cls(directory, snapshot.sha if snapshot else None, config, TensorFiles(weights))


def _locate(
    name: str, revision: str | None, contents: files.Contents, with_weights: bool
) -> tuple[Path, Snapshot | None]:
    """The directory with the config and tokenizer, and for a Hub model its snapshot."""
    directory, snapshot = _expanded(name), None
    if name and os.path.isdir(directory):  # noqa: PTH112 (never raises)
        if revision is not None:
            logger.warning(f"--revision {revision} has no effect on a local directory")
        files.refuse_broken_links(directory, contents)
    elif os.path.lexists(directory) or name.startswith(("/", ".", "~")):
        raise UserError(f"{name!r} is not a directory; name the one that has {contents.config}")
    else:
        from text_generation_server.checkpoint import hub  # It is slow to import.

        snapshot = hub.open_snapshot(name, revision or "main", contents, with_weights)
        directory = snapshot.directory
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


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
