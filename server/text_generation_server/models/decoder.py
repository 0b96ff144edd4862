"""What every family has in common: embeddings, a stack of blocks, a norm and a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from loguru import logger
from torch import Tensor

from text_generation_server.backends.base import (
    AttentionSpec,
    Backend,
    Batch,
    LowRank,
    Nonlinearity,
    Operation,
    PagedAttention,
)
from text_generation_server.checkpoint import Checkpoint, Config, model_keys
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.layers.experts import Routing
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.projection import StoredProjection
from text_generation_server.layers.rotary import Rope
from text_generation_server.layers.vocabulary import load_vocabulary
from text_generation_server.utils.progress import track


@dataclass
class Block(ABC):
    """One layer, as what comes before and after attention, which alone mixes tokens.

    A shard has some of its heads and some of its MLP, so the outputs of both need an `all_reduce`.
    """

    backend: Backend
    attention: AttentionSpec
    input_layernorm: Operation
    qkv: Linear

    def start(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """The queries, keys and values."""
        return self.qkv(self.input_layernorm(x), adapters)

    @abstractmethod
    def finish(self, x: Tensor, attended: Tensor, adapters: Tensor | None) -> Tensor:
        """The layer's output, from its input and its attention heads' outputs."""


@dataclass(eq=False)
class Decoder(ABC):
    """A family states its tensor names, and how to build a norm and a block."""

    checkpoint: Checkpoint
    config: Config
    """The checkpoint's, with the family's defaults."""
    backend: Backend
    adapters: Sequence[Adapter] = ()

    embedding_name = "model.embed_tokens"
    final_norm_name: ClassVar[str] = "model.norm"
    head_name: ClassVar[str] = "lm_head"
    norm_offset: ClassVar[float] = 0.0
    """Norms multiply by their weight plus this."""
    has_head_norms: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.hidden_size = self.size("hidden_size")
        self.vocab_size = self.size("vocab_size")
        self.layer_count = self.size("num_hidden_layers")
        self.num_adapters = len(self.adapters)
        self.is_tied = self.config.flag("tie_word_embeddings", False)
        if self.is_tied:
            self._follow_stored_head()
        positions = self.size("max_position_embeddings")
        self.ropes = [Rope(each, self.head_size(), positions) for each in self.rope_settings()]
        longest = self.ropes[0].max_positions
        self.max_positions = min(longest, model_keys.context_limit(self.config) or longest)
        self.default_positions = min(self.ropes[0].default_positions, self.max_positions)
        self.set_context_length(self.default_positions)

    def _follow_stored_head(self) -> None:
        """As in transformers, the tensors have the last word on what is tied to what."""
        checkpoint, head = self.checkpoint, self.head_name
        if checkpoint.has_own_head(head, self.embedding_name):
            logger.warning(f"Using {head} as stored, though the config ties it to the embeddings")
            self.is_tied = False
        elif checkpoint.has(f"{head}.weight") and not checkpoint.has_matrix(self.embedding_name):
            self.embedding_name = head

    def set_context_length(self, length: int) -> None:
        """Fixes the rotary frequencies for all requests, so that any can share a cached prefix."""
        if length > self.default_positions:
            logger.warning(
                f"{self.ropes[0].kind} RoPE is set for {length} tokens, in short requests too; "
                f"--max-total-tokens {self.default_positions} gives those the original frequencies"
            )
        self._rotaries = [self.backend.rotary(*rope.waves(length)) for rope in self.ropes]

    def load_weights(self) -> None:
        """Until this is called, the model only describes its architecture."""
        # The largest tensors come first, while their passing second copy adds to nothing else.
        self.embed, self.head = load_vocabulary(
            self.backend,
            self.embedding_name,
            self.embedding_scale(),
            StoredProjection(self.checkpoint, self.head_name, self.hidden_size, self.vocab_size),
            tied=self.is_tied,
        )
        layers = range(self.layer_count)
        tracked = track("Loading the weights", layers, quiet=self.backend.group.rank > 0)
        self.blocks = [self.load_block(layer) for layer in tracked]
        self._rope_indices = list(map(self.rope_index, layers))
        self.final_norm = self.load_norm(self.final_norm_name)

    def forward(self, attentions: Sequence[PagedAttention], batch: Batch) -> Tensor:
        """The logits of the batch's output rows. `attentions` has an entry for each block."""
        x, angles = self.embed(batch), [rotary(batch) for rotary in self._rotaries]
        adapters = self.backend.adapters(batch) if self.adapters else None
        for block, attend, rope in zip(self.blocks, attentions, self._rope_indices, strict=True):
            attended = attend(block.start(x, adapters), angles[rope], batch)
            if block is self.blocks[-1]:  # The other rows were needed only for the cache.
                x, attended = (self.backend.select_outputs(rows, batch) for rows in (x, attended))
                if adapters is not None:
                    adapters = self.backend.select_outputs(adapters, batch)
            x = block.finish(x, attended, adapters)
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

    def rope_settings(self) -> list[Config]:
        """One for each kind of layer. The first is that of the layers which see furthest."""
        return [self.config.rope]

    def rope_index(self, layer: int) -> int:
        return 0

    def routing(self, layer: int) -> Routing | None:
        """The layer's experts, if it has those in place of one MLP."""
        return None

    def divisors_name(self, layer: int) -> str | None:
        """The tensor that divides an ungated activation's output, if the checkpoint has it."""
        return None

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

    def head_gain(self, module: str) -> Tensor:
        return self.checkpoint.common_row(f"{module}.weight", self.head_size())

    def projection(self, module: str, inputs: int, outputs: int) -> StoredProjection:
        found = (adapter.low_rank(module, inputs, outputs) for adapter in self.adapters)
        updates = tuple(LowRank(index, 0, *pair) for index, pair in enumerate(found, 1) if pair)
        return StoredProjection(self.checkpoint, module, inputs, outputs, updates)

    def projections(self, parent: str, widths: Mapping[str, int]) -> list[StoredProjection]:
        """The children of `parent` that read the block's normed input, by name and width."""
        return [
            self.projection(f"{parent}.{name}", self.hidden_size, width)
            for name, width in widths.items()
        ]
