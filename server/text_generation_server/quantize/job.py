"""A calibrated conversion as steps that are each saved: text, gradients, measurement and blocks."""

import json
from dataclasses import asdict
from hashlib import blake2b

import torch
from loguru import logger
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from text_generation_server.quantize import backward
from text_generation_server.quantize.block_inputs import BlockInputs
from text_generation_server.quantize.calibrated import Quantizer
from text_generation_server.quantize.calibration_text import CalibrationText
from text_generation_server.quantize.formats.writer import NamedTensors, Writer
from text_generation_server.quantize.held_out import HeldOut
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.options import Calibration
from text_generation_server.quantize.output import Workspace
from text_generation_server.quantize.source import SourceModel
from text_generation_server.quantize.sublayers import Stage
from text_generation_server.quantize.text import Tokenizer
from text_generation_server.utils.progress import Progress

_TEXT, _STREAMS = "text", "streams"
_VERSION = 3
"""Of the workspace's files and the method that made them. Other versions' work is not resumed."""


class Job:
    """Constructing one checks all of its inputs, so that nothing is refused after hours of work."""

    def __init__(self, source: SourceModel, writer: Writer, calibration: Calibration) -> None:
        self._source, self._writer, self._calibration = source, writer, calibration
        self._model = model = LayerwiseModel(
            source.checkpoint, calibration.length, calibration.device
        )
        self._tokenizer = Tokenizer(source.directory, model.vocab_size)
        self._text = CalibrationText(model, self._tokenizer, calibration)
        self._fingerprint = source.fingerprint()
        writer.scaling = writer.scaling._replace(takes_scales=calibration.scaling)
        writer.prepare_calibration(model.length, self._fingerprint)
        self.held_out = HeldOut(model, self._tokenizer, self._text.held_out)

    @property
    def identity(self) -> str:
        """A digest of everything that affects the output."""
        numbers = asdict(self._calibration) | dict.fromkeys(("file", "measurement", "device"))
        source = [self._fingerprint, self._source.config.values]
        writer = [self._writer.settings, self._writer.given_measurement]
        text = [self._text.from_file.tolist(), self._model.length]
        return blake2b(
            json.dumps([_VERSION, *source, *writer, numbers, *text]).encode()
        ).hexdigest()

    def run(self, workspace: Workspace) -> tuple[set[str], NamedTensors]:
        """Runs the unfinished steps. Returns the new tensors' names, and an iterator over them."""
        model, directory = self._model, workspace.directory
        if not (directory / _TEXT).exists():
            workspace.save_tensors(_TEXT, {"token_ids": self._text.windows()})
        token_ids = load_file(directory / _TEXT)["token_ids"].clone()
        if not (directory / _gradients(0)).exists():
            for layer, tensors in backward.measure(
                model, token_ids, self._calibration.seed, directory
            ):
                workspace.save_tensors(_gradients(layer), tensors)
        self._writer.measure(
            lambda layer: self._stages(workspace, layer), model, token_ids, workspace
        )
        logger.info(f"Quantizing to {self._writer.description}, on the {model.device}")
        paths = [directory / name for name in self._quantize(workspace, token_ids)]
        names: set[str] = set()
        for path in paths:
            with safe_open(path, "pt") as file:
                names.update(file.keys())
        return names, (item for path in paths for item in sorted(load_file(path).items()))

    def _stages(self, workspace: Workspace, layer: int) -> list[Stage]:
        stages = self._model.stages(layer)
        backward.attach(stages, load_file(workspace.directory / _gradients(layer)))
        return stages

    def _quantize(self, workspace: Workspace, token_ids: Tensor) -> list[str]:
        """Returns the names of the files that hold the results."""
        model = self._model
        quantizer = Quantizer(self._source, self._writer, self._calibration.damping)
        names = [f"block-{layer}" for layer in range(model.layer_count)]
        done, streams = self._resume(workspace, token_ids)
        progress = Progress("Quantizing", model.layer_count - done)
        for layer in range(done, model.layer_count):
            stages = self._stages(workspace, layer)
            workspace.save_tensors(names[layer], quantizer.block(stages, streams))
            workspace.save_tensors(_STREAMS, streams.tensors() | {"done": torch.tensor(layer + 1)})
            progress.advance(1)
        if self._writer.quantizes_head:
            names.append("head")
            workspace.save_tensors(names[-1], quantizer.head(model.head(), streams))
        return names

    def _resume(self, workspace: Workspace, token_ids: Tensor) -> tuple[int, BlockInputs]:
        """The number of finished blocks, and the inputs of the next."""
        model, path = self._model, workspace.directory / _STREAMS
        windows = model.embed(token_ids)
        streams = BlockInputs(windows, list(map(model.fork, windows)))
        if not path.exists():
            return 0, streams
        saved = load_file(path)
        done = int(saved.pop("done"))
        logger.info(f"Resuming after block {done} of {model.layer_count}")
        streams.restore({key: x.to(model.device, copy=True) for key, x in saved.items()})
        return done, streams


def _gradients(layer: int) -> str:
    return f"gradients-{layer}"
