"""A calibrated conversion as steps that are each saved: text, measurement, blocks and head."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from hashlib import blake2b

import torch
from loguru import logger
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from text_generation_server.quantize.calibrated import BlockInputs, Quantizer
from text_generation_server.quantize.formats import exl2_measurement
from text_generation_server.quantize.formats.exl2 import Exl2Writer
from text_generation_server.quantize.formats.writer import Writer
from text_generation_server.quantize.generation import generate
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.options import Calibration
from text_generation_server.quantize.output import Workspace
from text_generation_server.quantize.sensitivity import measure
from text_generation_server.quantize.source import SourceModel
from text_generation_server.quantize.text import Tokenizer, calibration_windows
from text_generation_server.utils.progress import Progress

_TEXT, _STREAMS = "text", "streams"


class Job:
    """Constructing one checks all of its inputs, so that nothing is refused after hours of work."""

    def __init__(self, source: SourceModel, writer: Writer, calibration: Calibration) -> None:
        self._source, self._writer, self._calibration = source, writer, calibration
        self._model = model = LayerwiseModel(
            source.checkpoint, calibration.length, calibration.device
        )
        self._tokenizer = Tokenizer(source.directory, model.vocab_size)
        self._token_ids = None
        if calibration.file is not None:
            self._token_ids = calibration_windows(
                self._tokenizer,
                calibration.file,
                calibration.samples,
                model.length,
                calibration.seed,
            )
        self._fingerprint = source.fingerprint()
        self._losses = None
        if calibration.measurement is not None:
            self._losses = exl2_measurement.read_measurement(
                calibration.measurement, self._fingerprint, source.projections
            )
        writer.scaling = writer.scaling._replace(takes_scales=calibration.scaling)
        writer.record_calibration(model.length)

    @property
    def identity(self) -> str:
        """Changes with anything that would change the output."""
        numbers = asdict(self._calibration) | dict.fromkeys(("file", "measurement", "device"))
        text = None if self._token_ids is None else self._token_ids.tolist()
        inputs = [
            self._fingerprint,
            self._source.config.values,
            self._writer.settings,
            self._losses,
        ]
        return blake2b(
            json.dumps([*inputs, numbers, text, self._model.length]).encode()
        ).hexdigest()

    def run(self, workspace: Workspace) -> tuple[set[str], Iterator[tuple[str, Tensor]]]:
        """Does what remains. Returns the names of the new tensors, and the tensors in turn."""
        token_ids = self._text(workspace)
        if isinstance(self._writer, Exl2Writer) and self._writer.needs_measurement:
            self._writer.allocate(self._measurement(workspace, token_ids))
        logger.info(f"Quantizing to {self._writer.description}, on the {self._model.device}")
        paths = [workspace.directory / name for name in self._quantize(workspace, token_ids)]
        names: set[str] = set()
        for path in paths:
            with safe_open(path, "pt") as file:
                names.update(file.keys())
        return names, (item for path in paths for item in sorted(load_file(path).items()))

    def _text(self, workspace: Workspace) -> Tensor:
        if self._token_ids is not None:
            return self._token_ids
        path, seed = workspace.directory / _TEXT, self._calibration.seed
        if not path.exists():
            logger.info("There is no --calibration file, so the model writes its own text")
            openings = self._tokenizer.openings(self._calibration.samples, seed)
            size = torch.float32.itemsize * sum(each.size for each in self._source.projections)
            token_ids = generate(self._model, self._tokenizer.prefix, openings, seed, size)
            workspace.save_tensors(_TEXT, {"token_ids": token_ids})
        return load_file(path)["token_ids"].clone()

    def _measurement(
        self, workspace: Workspace, token_ids: Tensor
    ) -> dict[str, exl2_measurement.Losses]:
        path = workspace.directory / exl2_measurement.FILE_NAME
        if not path.exists():
            losses = self._losses or measure(
                self._model,
                token_ids,
                self._calibration,
                self._writer.scaling,
                workspace.directory,
            )
            workspace.save(
                path.name,
                lambda new: exl2_measurement.write_measurement(new, self._fingerprint, losses),
            )
        shutil.copyfile(path, workspace.checkpoint / path.name)
        # As the file rounds it, so that reusing the file gives the same bytes.
        return exl2_measurement.read_measurement(path, self._fingerprint, self._source.projections)

    def _quantize(self, workspace: Workspace, token_ids: Tensor) -> list[str]:
        """Returns the names of the files that hold the results."""
        model = self._model
        quantizer = Quantizer(self._source, self._writer, self._calibration.damping)
        names = [f"block-{layer}" for layer in range(model.layer_count)]
        done, streams = self._resume(workspace, token_ids)
        progress = Progress("Quantizing", model.layer_count - done)
        for layer in range(done, model.layer_count):
            tensors, streams = quantizer.block(model.sublayers(layer), streams)
            workspace.save_tensors(names[layer], tensors)
            workspace.save_tensors(_STREAMS, streams._asdict() | {"done": torch.tensor(layer + 1)})
            progress.advance(1)
        if self._writer.quantizes_head:
            names.append("head")
            workspace.save_tensors(names[-1], quantizer.head(model.head(), streams))
        return names

    def _resume(self, workspace: Workspace, token_ids: Tensor) -> tuple[int, BlockInputs]:
        """The number of finished blocks, and the inputs of the next."""
        model, path = self._model, workspace.directory / _STREAMS
        if not path.exists():
            x = model.embed(token_ids)
            return 0, BlockInputs(x, x)
        saved = load_file(path)
        done = int(saved.pop("done"))
        logger.info(f"Resuming after block {done} of {model.layer_count}")
        return done, BlockInputs(**{key: x.to(model.device, copy=True) for key, x in saved.items()})
