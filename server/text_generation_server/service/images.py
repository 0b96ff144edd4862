"""Describes and encodes images for the router, in turns with the steps."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from loguru import logger

from text_generation_server.checkpoint import tokenizer
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.runner.model import Model, ServedModel
from text_generation_server.service.compute_lock import ComputeLock
from text_generation_server.utils.errors import UserError
from text_generation_server.vision.source import VisionSource

if TYPE_CHECKING:
    from text_generation_server.vision.tower import VisionTower


class VisionOptions(NamedTuple):
    source: VisionSource | str
    """It may be the reason why there is none."""
    processor_kwargs: str | None
    is_required: bool
    """Whether a flag has asked for the tower, so that failing to load it stops the start."""


class CancelledError(Exception):
    """The client has left."""


class Images:
    """Construct it after the language model, while torch still has all the threads."""

    def __init__(self, source: VisionSource, model: Model, processor_kwargs: str | None) -> None:
        self._threads = torch.get_num_threads()
        self._encoding = threading.Lock()
        self._tower = tower = _load_tower(source, model, _parse_kwargs(processor_kwargs))
        if tower.hidden_size != model.decoder.embedding.width:
            raise UserError(
                f"the vision tower is for a hidden size of {tower.hidden_size}, but the model's is "
                f"{model.decoder.embedding.width}; name the model's own source repository"
            )
        self.fingerprint = tower.fingerprint
        self.info = pb.Vision(
            placeholder=tower.family.placeholder,
            marked_placeholder=tower.family.marked_placeholder,
            token_id=tower.family.token_id,
            embedding_size=tower.hidden_size * (1 + source.spec.deepstack_blocks),
            max_run_tokens=tower.family.max_run_tokens if model.has_bidirectional_images else 0,
        )

    def describe(self, request: pb.ImageRequest) -> pb.ImageLayout:
        family = self._tower.family
        try:
            text, grid_width = family.layout(self._tower.process(request.file, request.max_pixels))
        except UserError as error:
            return pb.ImageLayout(refusal=str(error))
        count = text.count(family.image_token)
        return pb.ImageLayout(text=text, num_embeddings=count, grid_width=grid_width)

    def encode(
        self, request: pb.ImageRequest, lock: ComputeLock, is_wanted: Callable[[], bool]
    ) -> pb.ImageEmbeddings:
        """The image has been described, and so is known to be valid."""
        inputs = self._tower.process(request.file, request.max_pixels)
        with self._encoding, lock.in_turns(self._threads) as give_way:

            def between_layers() -> None:
                if not is_wanted():
                    raise CancelledError
                give_way()

            try:
                embeddings = self._tower.encode(inputs, between_layers)
            except CancelledError:
                return pb.ImageEmbeddings(failure="the request was cancelled")
            except (MemoryError, torch.OutOfMemoryError):
                return pb.ImageEmbeddings(
                    failure="the vision tower ran out of memory; send a smaller image, or lower "
                    "--max-batch-total-tokens"
                )
        if not embeddings.isfinite().all():
            return pb.ImageEmbeddings(failure="the vision tower produced NaN or infinite values")
        return pb.ImageEmbeddings(values=embeddings.numpy().tobytes())


def load_images(options: VisionOptions, model: ServedModel) -> Images | str:
    """The result may be the reason why the model takes no images."""
    source, processor_kwargs, is_required = options
    try:
        if isinstance(source, str):
            raise UserError(source)
        if not isinstance(model, Model):
            raise UserError("the model runs through transformers' code; leave --model-impl out")
        model.image_spec = source.spec
        if model.backend.group.rank > 0:
            return "only the first shard has the vision tower"
        return Images(source, model, processor_kwargs)
    except UserError as error:
        if is_required:
            raise UserError(f"The model cannot take images: {error}") from error
        if model.checkpoint.is_multimodal:
            logger.info(f"Only the language model is loaded, and it takes no images: {error}")
        return str(error)


def _load_tower(source: VisionSource, model: Model, kwargs: dict[str, Any]) -> VisionTower:
    from text_generation_server.vision.tower import VisionTower  # It imports transformers.

    backend, vocabulary = model.backend, tokenizer.load(model.checkpoint.directory)

    device = backend.constant(torch.zeros(1)).device
    # Several of the towers overflow float16.
    dtype = torch.bfloat16 if device.type == "cuda" and backend.dtype == "bfloat16" else torch.float
    try:
        tower = VisionTower(source, vocabulary.id_to_token, kwargs, device, dtype)
    except UserError:
        raise
    except Exception as error:  # transformers refuses a config with errors of many classes.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"transformers cannot load the vision tower ({type(error).__name__}: {cause}); restore "
            "the model's files"
        ) from error
    logger.info(
        f"Loaded the vision tower, which takes {tower.num_bytes >> 20} MiB; "
        "--vision-model none leaves it out"
    )
    return tower


def _parse_kwargs(text: str | None) -> dict[str, Any]:
    try:
        kwargs = json.loads(text or "{}")
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        example = '{"size": {"longest_edge": 1024}}'
        raise UserError(f"--mm-processor-kwargs must be a JSON object, such as '{example}'")
    return kwargs
