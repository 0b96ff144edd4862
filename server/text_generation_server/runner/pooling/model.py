"""An encoder, or a decoder without its head, bound to its weights and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor

from text_generation_server.backends.base import Backend
from text_generation_server.backends.cache import Cache, CacheConfig
from text_generation_server.backends.specs import Batch
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.pooling import PoolingMode, PoolingSettings, read_pooling
from text_generation_server.checkpoint.tokenizer.settings import model_max_length
from text_generation_server.layers import Decoder, Step
from text_generation_server.layers.bind import Loader
from text_generation_server.layers.encoder import Encoder
from text_generation_server.models import tasks
from text_generation_server.runner.model import Model

Integers = NDArray[np.int64]


class PoolingModel(ABC):
    tree: Encoder | Decoder
    caches: CacheConfig
    vocab_size: int
    max_positions: int
    width: int
    """That of a row that `forward` gives."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, task: tasks.Task, usual: PoolingMode
    ) -> None:
        """`usual` is the pooling for a checkpoint whose files name none."""
        self.checkpoint, self.backend, self.task = checkpoint, backend, task
        self.architecture = checkpoint.config.model_type
        self.load_note = f"to {task}"
        self.settings: PoolingSettings = read_pooling(checkpoint.directory)
        if task == "rerank":
            self.settings = replace(self.settings, modes=("cls",), normalizes=False)
        elif not self.settings.modes:
            logger.warning(
                f"The model has no sentence-transformers files that name its pooling, so it gets "
                f"{usual} pooling, normalized; if it was trained otherwise, add those files"
            )
            self.settings = replace(self.settings, modes=(usual,), normalizes=True)

    @property
    def default_positions(self) -> int:
        """The length at which sentence-transformers truncates."""
        trained = self.settings.max_length or model_max_length(self.checkpoint.directory)
        return min(trained or self.max_positions, self.max_positions)

    @abstractmethod
    def set_limits(self, max_length: int, max_tokens: int) -> None:
        """Prepares for inputs of up to `max_length`, in batches of up to `max_tokens`."""

    def stage(self, token_ids: Integers, positions: Integers, token_types: Integers) -> None:  # noqa: B027
        """Gives the next pass what a `Batch` does not carry."""

    @abstractmethod
    def forward(self, caches: Mapping[str, Cache], batch: Batch) -> Tensor:
        """A row for each of `logits_indices`. Every layer reads only what it has just cached."""


class EncoderModel(PoolingModel):
    def __init__(
        self, encoder: Encoder, checkpoint: Checkpoint, backend: Backend, task: tasks.Task
    ) -> None:
        super().__init__(checkpoint, backend, task, usual="mean")
        self.tree = encoder
        encoder.fit(checkpoint)
        loader = Loader(checkpoint, backend)
        self.caches = CacheConfig(backend, encoder.cache_specs(loader.shard))
        self.vocab_size, self.max_positions = encoder.words.count, encoder.max_positions
        self.width = 1 if encoder.classifier else encoder.words.width
        self._embed, self._encode = encoder.bind_embeddings(loader), encoder.bind(loader)
        self._embeddings = np.zeros((0, encoder.words.width), np.float32)
        checkpoint.check_all_read()
        backend.finish_loading([spec.attention for spec in self.caches.specs.values()])

    def set_limits(self, max_length: int, max_tokens: int) -> None:
        self._embeddings = np.zeros((max_tokens, self._embeddings.shape[1]), np.float32)

    def stage(self, token_ids: Integers, positions: Integers, token_types: Integers) -> None:
        rows = self._embed(*map(torch.from_numpy, (token_ids, positions, token_types)))
        self._embeddings[: len(rows)] = rows.numpy()

    def forward(self, caches: Mapping[str, Cache], batch: Batch) -> Tensor:
        x = self.backend.from_host(self._embeddings, batch)
        return self._encode(x, Step(batch, caches, {}))


class HeadlessDecoder(PoolingModel):
    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__(checkpoint, backend, "embed", usual="lasttoken")
        tasks.without_head(decoder, checkpoint)
        self._model = model = Model(checkpoint, backend, with_head=False)
        self.tree, self.caches, self.width = model.decoder, model.caches, decoder.embedding.width
        self.vocab_size, self.max_positions = model.vocab_size, model.max_positions

    @property
    def default_positions(self) -> int:
        return min(super().default_positions, self._model.default_positions)

    def set_limits(self, max_length: int, max_tokens: int) -> None:
        self._model.set_context_length(max_length)

    def forward(self, caches: Mapping[str, Cache], batch: Batch) -> Tensor:
        step = self._model.step(caches, batch)
        return self._model.hidden(self._model.embed(step), step)


def load_pooling_model(checkpoint: Checkpoint, backend: Backend, task: tasks.Task) -> PoolingModel:
    tree = tasks.describe(checkpoint.config, task)
    backend.expect_only_prefill()
    if isinstance(tree, Encoder):
        return EncoderModel(tree, checkpoint, backend, task)
    return HeadlessDecoder(tree, checkpoint, backend)
