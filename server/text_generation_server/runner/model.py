"""A model's tree, bound to one shard's weights and backend."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Protocol

import numpy as np
from loguru import logger
from torch import Tensor

from text_generation_server import generic, models
from text_generation_server.backends.base import (
    Backend,
    BatchOperation,
    HostBackend,
    HostRows,
    StagedRows,
)
from text_generation_server.backends.cache import Cache, CacheConfig, check_cache_dtype
from text_generation_server.backends.specs import Batch
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.layers import Step, rope_scaling
from text_generation_server.layers.base import Forward
from text_generation_server.layers.bind import Loader
from text_generation_server.layers.rotary import Rope
from text_generation_server.layers.shard_counts import ShardCounts
from text_generation_server.runner import mtp
from text_generation_server.runner.embedded import EmbeddedInputs
from text_generation_server.utils.heap import release_free_memory
from text_generation_server.utils.progress import track
from text_generation_server.vision.source import ImageSpec


class ServedModel(Protocol):
    """What the runners and the service need of a model, whether it is native or generic."""

    checkpoint: Checkpoint
    backend: Backend
    adapters: Sequence[Adapter]
    caches: CacheConfig
    vocab_size: int
    max_positions: int
    default_positions: int
    architecture: str
    """For the start-up summary."""
    load_note: str
    """For the log: how the model was loaded."""
    weight_sizes: tuple[float, int] | None
    """Bits per weight and bytes, for a model that has no tree from which to work them out."""

    def set_context_length(self, length: int) -> None: ...

    def bind_caches(self, caches: Mapping[str, Cache]) -> BatchOperation:
        """The forward pass, for a device backend to compile."""

    def compile(
        self, caches: Mapping[str, Cache], max_tokens: int, max_outputs: int
    ) -> BatchOperation:
        """The forward pass on a host backend, whose logits are valid until the next call."""


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    adapters: Sequence[Adapter] = (),
    model_impl: str | None = None,
    with_mtp: bool = False,
) -> ServedModel:
    if not generic.is_chosen(checkpoint.config, model_impl):
        return Model(checkpoint, backend, adapters, with_mtp)
    generic.require_tested_transformers(checkpoint.config)
    from text_generation_server.generic.model import GenericModel  # It imports transformers.

    return GenericModel(checkpoint, backend, adapters)


class Model:
    """A native model. Constructing one loads the weights."""

    weight_sizes: tuple[float, int] | None = None
    image_spec = ImageSpec()
    hidden_states: HostRows
    """With an MTP head, a compiled pass leaves the normed hidden state of every row here."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        adapters: Sequence[Adapter] = (),
        with_mtp: bool = False,
        with_head: bool = True,
    ) -> None:
        """`with_mtp` loads the checkpoint's MTP head too, if it has one that can be used.

        Without `with_head`, the model goes no further than `hidden`.
        """
        self.checkpoint, self.backend, self.adapters = checkpoint, backend, adapters
        decoder = models.describe(checkpoint.config, logger.warning)
        if decoder.mtp and decoder.mtp.stored_tensors(checkpoint):
            remedy = "give --speculate 0 to every node, or to none"
            backend.group.require_same("whether they load the MTP head", with_mtp, remedy)
        self.decoder = decoder = decoder.fit(checkpoint, with_mtp=with_mtp)
        checkpoint.keep_dense(decoder.dense_modules)
        ShardCounts(decoder, checkpoint.is_quantized).require(backend.group.size)
        check_cache_dtype(backend.kv_cache_dtype, decoder.cache_specs(backend.group.info).values())
        for rope in decoder.ropes:
            rope_scaling.check(rope)
        self.vocab_size = decoder.embedding.count
        self.max_positions = decoder.max_positions
        self.default_positions = decoder.default_positions
        self.set_context_length(self.default_positions)
        if adapters and checkpoint.has_rescaled_activations:
            logger.warning(
                "This checkpoint's quantizer rescaled its activations, so an adapter gives wrong "
                "answers unless it was trained on this very checkpoint; for one trained on the "
                "original, serve a copy from `quantize --format gptq --no-scaling`"
            )

        loader = Loader(checkpoint, backend, adapters)
        # The largest tensors come first, since repacking one needs a second copy for a while.
        self._add_per_layer_inputs = decoder.bind_per_layer_inputs(loader)
        table = loader.read_table(decoder.embedding)
        self.embed = decoder.bind_embedding(loader, table)
        if with_head:
            self.logits = decoder.bind_head(loader, table)
        del table
        blocks = list(decoder.blocks)
        self.mtp = mtp.try_bind(decoder.mtp, loader) if decoder.mtp else None
        if self.mtp is None:  # An MTP head needs the last block's output in every row.
            self.decoder = decoder = replace(decoder, mtp=None)
            blocks[-1] = blocks[-1].with_logits_rows_only()
        tracked = track("Loading the weights", blocks, quiet=backend.group.rank > 0)
        self._blocks: list[Forward] = []
        for block in tracked:
            self._blocks.append(block.bind(loader))
            release_free_memory()
        self._norm = decoder.norm.bind(loader)
        self.fused_qkv = fused = loader.fused_qkv
        self.architecture = checkpoint.config.model_type
        self.load_note = f"with Q, K and V fused in {sum(fused)} of {len(fused)} layers"
        checkpoint.check_all_read()
        for adapter in adapters:
            adapter.check_all_read(decoder.rename)

        self.caches = CacheConfig(
            backend, decoder.cache_specs(loader.shard), decoder.state_specs(loader.shard)
        )
        backend.finish_loading([spec.attention for spec in self.caches.specs.values()])

    def set_context_length(self, length: int) -> None:
        """Fixes the rotary frequencies for all requests, so that any can share a cached prefix."""
        ropes = self.decoder.ropes
        if ropes and length > self.default_positions:
            logger.warning(
                f"{ropes[0].rope_type} RoPE is set for {length} tokens, in short requests too; "
                f"--max-total-tokens {self.default_positions} gives those the original frequencies"
            )
        self._frequencies = {rope: rope_scaling.frequencies(rope, length) for rope in ropes}
        self._cos_sin = {rope: self.backend.cos_sin(*it) for rope, it in self._frequencies.items()}

    @property
    def has_bidirectional_images(self) -> bool:
        return any(spec.attention.allows_bidirectional for spec in self.caches.specs.values())

    @property
    def prompt_embedding_size(self) -> int:
        """0 if an embedding cannot stand for a token, since the model needs the id or position."""
        decoder = self.decoder
        needs_ids = decoder.per_layer_embedding or not isinstance(decoder.positions, Rope)
        return 0 if needs_ids else decoder.embedding.width

    def embedded_inputs(self) -> EmbeddedInputs:
        width, is_bidirectional = self.decoder.embedding.width, self.has_bidirectional_images
        return EmbeddedInputs(self.image_spec, width, self._frequencies, is_bidirectional)

    def step(self, caches: Mapping[str, Cache], batch: Batch) -> Step:
        cos_sin = {rope: compute(batch) for rope, compute in self._cos_sin.items()}
        if not self.adapters:
            return Step(batch, caches, cos_sin)
        lora_ids = self.backend.lora_ids(batch)
        return Step(batch, caches, cos_sin, lora_ids, self.backend.select_outputs(lora_ids, batch))

    def hidden(self, x: Tensor, step: Step, deepstack: Sequence[StagedRows] = ()) -> Tensor:
        """From every row's embedding to the normed hidden states of `logits_indices`."""
        step = self._add_per_layer_inputs(x, step)
        for block, staged in zip_longest(self._blocks, deepstack):
            x = block(x, step)
            if staged:
                x = self.backend.merge_rows(x, staged)
        x = self._norm(x)
        if self.mtp is None:
            return x
        assert isinstance(self.backend, HostBackend)
        self.backend.to_host(x, self.hidden_states)
        return self.backend.select_outputs(x, step.batch)

    def forward(self, caches: Mapping[str, Cache], batch: Batch) -> Tensor:
        """The logits of the batch's `logits_indices`."""
        step = self.step(caches, batch)
        return self.logits(self.hidden(self.embed(step), step), step)

    def forward_embedded(
        self, caches: Mapping[str, Cache], inputs: EmbeddedInputs, batch: Batch
    ) -> Tensor:
        """`forward` for a batch in which some positions have embeddings from the router."""
        step, merge = self.step(caches, batch), self.backend.merge_rows
        moved = {rope: merge(step.cos_sin[rope], rows) for rope, rows in inputs.cos_sin.items()}
        step = replace(step, cos_sin={**step.cos_sin, **moved})
        x = merge(self.embed(step), inputs.embeddings)
        return self.logits(self.hidden(x, step, inputs.deepstack), step)

    def bind_caches(self, caches: Mapping[str, Cache]) -> BatchOperation:
        return partial(self.forward, caches)

    def compile(
        self, caches: Mapping[str, Cache], max_tokens: int, max_outputs: int
    ) -> BatchOperation:
        assert isinstance(self.backend, HostBackend)
        if self.mtp is not None:
            self.hidden_states = np.zeros((max_tokens, self.decoder.embedding.width), np.float32)
        return self.backend.compile(self.bind_caches(caches), max_tokens, max_outputs)
