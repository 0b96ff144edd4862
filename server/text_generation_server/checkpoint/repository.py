"""A model's files on this machine, fetched if need be and checked. This needs no torch."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint import detection, files, multimodal
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.errors import UserError

_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
_PIPELINE_TAG = re.compile(r"^pipeline_tag:[ \t]*['\"]?([\w-]+)", re.MULTILINE)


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
        precheck: Callable[[Config, detection.Quantization | None], None] | None = None,
    ) -> Repository:
        """`model_id` is a directory or a Hub id, and `quantize` a format that it must have.

        `precheck` may refuse the model by its settings, before any weights are downloaded.
        """
        detection.check_request(quantize)
        override = os.environ.get("WEIGHTS_CACHE_OVERRIDE")
        directory = Path(os.path.expanduser(model_id)).absolute()  # noqa: PTH111 (never raises)
        snapshot = None
        if model_id and directory.is_dir():
            if revision is not None:
                logger.warning(f"--revision {revision} has no effect on a local directory")
        elif directory.is_file() or model_id.startswith(("/", ".", "~")):
            raise UserError(f"{model_id} is not a directory; name the one that has config.json")
        else:
            from text_generation_server.checkpoint import hub  # Slow to import.

            snapshot = hub.open_snapshot(model_id, revision or "main", with_weights=not override)
            directory = snapshot.directory

        if not (directory / files.CONFIG).is_file():
            raise UserError(f"{model_id} has no config.json; name a model in transformers' layout")
        whole = Config.read(directory / files.CONFIG)
        config, is_multimodal = multimodal.text_config(whole), multimodal.is_multimodal(whole)
        declared = detection.declared_quantization(directory, config, quantize)
        if precheck is not None:
            precheck(config, declared)
        if snapshot is not None:
            snapshot.download_weights()
        tensors = _open_weights(directory, override, is_multimodal)
        quantization = detection.detect(declared, tensors, quantize)
        sha = snapshot.sha if snapshot else None
        return cls(directory, sha, config, tensors, quantization, is_multimodal)

    @property
    def pipeline_tag(self) -> str | None:
        path = self.directory / files.MODEL_CARD
        card = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
        front_matter = _FRONT_MATTER.match(card)
        tag = _PIPELINE_TAG.search(front_matter[1]) if front_matter else None
        return tag[1] if tag else None


def _open_weights(directory: Path, override: str | None, is_multimodal: bool) -> TensorFiles:
    place, remedy = str(directory), "fetch them, from another revision if this one has none"
    if override:
        directory = Path(override)
        place, remedy = f"WEIGHTS_CACHE_OVERRIDE ({override})", "put them there, or unset it"
        if not directory.is_dir():
            raise UserError(f"{place} is not a directory; correct or unset it")
    names = files.require_weights(files.list_names(directory), place, remedy)
    paths = [directory / name for name in names]
    return TensorFiles(paths, multimodal.text_name if is_multimodal else str)
