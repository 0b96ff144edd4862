"""What every family has in common: embeddings, a stack of blocks, a norm and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from text_generation_server.backends.base import (
    AttentionSpec,
    Backend,
    Batch,
    Nonlinearity,
    Operation,
    PagedAttention,
)
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.layers.linear import Linear, StoredProjection
from text_generation_server.layers.rotary import rotary_frequencies
from text_generation_server.layers.vocabulary import load_vocabulary


@dataclass
class Block(ABC):
    """One layer, as what comes before and after attention, which alone mixes tokens.

    A shard has some of its heads and some of its MLP, so the outputs of both need an `all_reduce`.
    """

    backend: Backend
    attention: AttentionSpec
    input_layernorm: Operation
    qkv: Linear

    @abstractmethod
    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The layer's output, from its input and its attention heads' outputs."""


class Decoder(ABC):
    """A family states its tensor names and defaults, and how to build a norm and a block."""

    embedding_name: ClassVar[str] = "model.embed_tokens"
    final_norm_name: ClassVar[str] = "model.norm"
    head_name: ClassVar[str] = "lm_head"
    default_max_positions: ClassVar[int] = 2048
    default_tied: ClassVar[bool] = False
    default_rotary_fraction: ClassVar[float] = 1.0

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.checkpoint, self.config, self.backend = checkpoint, checkpoint.config, backend
        self.hidden_size = self.size("hidden_size")
        self.vocab_size = self.size("vocab_size")
        self.max_positions = self.size("max_position_embeddings", self.default_max_positions)
        frequencies = rotary_frequencies(
            self.config.rope, self.head_size(), self.default_rotary_fraction
        )
        self.rotary = backend.rotary(frequencies)

    def load_weights(self) -> None:
        """Until this is called, the model only describes its architecture."""
        # The largest tensors come first, while their passing second copy adds to nothing else.
        self.embed, self.head = load_vocabulary(
            self.backend,
            self.embedding_name,
            self.embedding_scale(),
            self.projection(self.head_name, self.hidden_size, self.vocab_size),
            tied=self.config.flag("tie_word_embeddings", self.default_tied),
        )
        self.blocks = [self.load_block(layer) for layer in range(self.size("num_hidden_layers"))]
        self.final_norm = self.load_norm(self.final_norm_name)

    def forward(self, attentions: Sequence[PagedAttention], batch: Batch) -> Tensor:
        """The logits of the batch's output rows. `attentions` has an entry for each block."""
        x, angles = self.embed(batch), self.rotary(batch)
        for block, attend in zip(self.blocks, attentions, strict=True):
            attended = attend(block.qkv(block.input_layernorm(x)), angles, batch)
            if block is self.blocks[-1]:  # The other rows were needed only for the cache.
                x, attended = (self.backend.select_outputs(rows, batch) for rows in (x, attended))
            x = block.finish(x, attended)
        return self.logits(self.final_norm(x))

    def logits(self, x: Tensor) -> Tensor:
        cap = self.logit_cap()
        return self.backend.soft_cap(self.head(x), cap) if cap else self.head(x)

    def logit_cap(self) -> float | None:
        return None

    def embedding_scale(self) -> float:
        return 1.0

    def head_size(self) -> int:
        return self.size("head_dim", self.hidden_size // self.size("num_attention_heads"))

    def has_parallel_residual(self) -> bool:
        """Whether the MLP reads the block's input, and not the sum with attention's output."""
        return False

    @abstractmethod
    def attention_spec(self, layer: int) -> AttentionSpec: ...

    @abstractmethod
    def nonlinearity(self) -> Nonlinearity: ...

    @abstractmethod
    def norm_epsilon(self) -> float: ...

    @abstractmethod
    def load_norm(self, module: str) -> Operation: ...

    @abstractmethod
    def load_block(self, layer: int) -> Block: ...

    def size(self, key: str, default: int | None = None) -> int:
        value = self.config.integer(key, default)
        if value <= 0:
            raise self.config.invalid(key, "positive")
        return value

    def vector(self, name: str, length: int | None = None) -> Tensor:
        return self.checkpoint.tensor(name, (length or self.hidden_size,)).float()

    def projection(self, module: str, inputs: int, outputs: int) -> StoredProjection:
        return StoredProjection(self.checkpoint, module, inputs, outputs)
