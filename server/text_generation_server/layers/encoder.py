"""The root of a BERT-style tree, whose blocks see a whole input and normalize after each sum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from text_generation_server.layers.attention import Attention
from text_generation_server.layers.base import Forward, Layer, Step
from text_generation_server.layers.embedding import Embedding
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.mlp import Mlp
from text_generation_server.layers.norm import Norm

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.layers.bind import Loader


@dataclass(frozen=True, eq=False)
class EncoderBlock(Layer):
    """`x = attention_norm(x + attention(x))`, and then `mlp_norm(x + mlp(x))`."""

    attention: Attention
    attention_norm: Norm
    mlp: Mlp
    mlp_norm: Norm

    def bind(self, loader: Loader) -> Forward:
        backend, attention, mlp = loader.backend, self.attention.bind(loader), self.mlp.bind(loader)
        attention_norm, mlp_norm = self.attention_norm.bind(loader), self.mlp_norm.bind(loader)

        def forward(x: Tensor, step: Step) -> Tensor:
            attended = attention(x, step)
            if self.attention.logits_rows_only:
                x = backend.select_outputs(x, step.batch)
            x = attention_norm(backend.add(x, attended))
            return mlp_norm(backend.add(x, mlp(x, step)))

        return forward


@dataclass(frozen=True, eq=False)
class Classifier(Layer):
    """`out_proj(tanh(dense(x)))`, of an input's first token."""

    dense: Linear
    out_proj: Linear

    def bind(self, loader: Loader) -> Forward:
        dense, out_proj = (loader.linear(loader.read_columns(it)) for it in self.walk(Linear))
        return lambda x, step: out_proj(loader.backend.soft_cap(dense(x, step), 1.0), step)


@dataclass(frozen=True, eq=False)
class Encoder(Layer):
    words: Embedding
    positions: Embedding
    token_types: Embedding
    norm: Norm
    """That of the embeddings' sum."""
    blocks: tuple[EncoderBlock, ...]
    classifier: Classifier | None
    first_position: int
    """The row of `positions` for an input's first token."""
    rename: Callable[[str], str | None]
    """From a tensor's stored name to its name in this tree, or to None if it has no effect."""

    @property
    def max_positions(self) -> int:
        return self.positions.count - self.first_position

    def fit(self, checkpoint: Checkpoint) -> None:
        """Gives the checkpoint's tensors this tree's names."""
        checkpoint.tensors.rename(self.rename)
        checkpoint.keep_dense(linear.name for linear in self.walk(Linear) if linear.stays_dense)

    def bind_embeddings(self, loader: Loader) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """From token ids, positions and token types to the sum of their rows, on the host.

        A model with one token type ignores those that its tokenizer gives a pair.
        """
        words, positions, token_types = (
            loader.checkpoint.dense(table.name, table.width, table.count).weight
            for table in (self.words, self.positions, self.token_types)
        )
        positions, token_types = positions[self.first_position :].float(), token_types.float()

        def embed(token_ids: Tensor, places: Tensor, types: Tensor) -> Tensor:
            rows = words.index_select(0, token_ids).float()
            rows += token_types if len(token_types) == 1 else token_types.index_select(0, types)
            return rows.add_(positions.index_select(0, places))

        return embed

    def bind(self, loader: Loader) -> Forward:
        """From the embeddings' sum to the hidden states of `logits_indices`, or to their logits."""
        *blocks, last = self.blocks
        last = replace(last, attention=replace(last.attention, logits_rows_only=True))
        norm = self.norm.bind(loader)
        layers = [layer.bind(loader) for layer in (*blocks, last, self.classifier) if layer]

        def forward(x: Tensor, step: Step) -> Tensor:
            x = norm(x)
            for layer in layers:
                x = layer(x, step)
            return x

        return forward
