"""A head for multi-token prediction (MTP), from DeepSeek-V3: one more block, which drafts tokens.

At position p it takes the model's final hidden state there and the embedding of token p + 1:

    x = projection(concat(embedding_norm(embedding), hidden_norm(hidden)))
    output = norm(block(x))

The model's own LM head turns the output into the logits of token p + 2. To draft a further token,
the output takes the place of the hidden state at p + 1.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from text_generation_server.layers.base import Layer, Step
from text_generation_server.layers.block import Block
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.norm import Norm

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.layers.bind import Loader

MtpForward: TypeAlias = "Callable[[Tensor, Tensor, Step], Tensor]"
"""From (the next tokens' embeddings, hidden states, step) to the head's output."""


@dataclass(frozen=True, eq=False)
class MtpHead(Layer):
    name: str
    """The module that holds all the others."""
    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear
    block: Block
    norm: Norm
    tensor_pattern: str
    """This matches the stored names of its tensors. The group `name` is their name in the tree."""
    is_declared: bool = True
    """Whether the config says that there is a head. If not, the tensors may still have one."""

    def rename(self, stored: str) -> str | None:
        """A tensor's name in the tree, or None if it is not the head's."""
        match = re.fullmatch(self.tensor_pattern, stored)
        return match["name"] if match else None

    def stored_tensors(self, checkpoint: Checkpoint) -> list[str]:
        return list(filter(self.rename, checkpoint.tensors))

    def bind(self, loader: Loader) -> MtpForward:
        """The projection is column-parallel. Every shard gets the whole output."""
        backend, block = loader.backend, self.block
        embedding_norm, hidden_norm, norm = (
            each.bind(loader) for each in (self.embedding_norm, self.hidden_norm, self.norm)
        )
        columns = loader.partition(self.projection.out_features)
        own, widths = columns[loader.shard.rank], list(map(len, columns))
        project = loader.column_parallel(self.projection, slice(own.start, own.stop))
        (attention, add_attention), (mlp, add_mlp) = (
            residual.bind(loader) for residual in (block.attention, block.mlp)
        )

        def forward(embeddings: Tensor, hidden: Tensor, step: Step) -> Tensor:
            x = backend.concat([embedding_norm(embeddings), hidden_norm(hidden)])
            x = backend.all_gather(project(x, step), widths)
            attended = attention(x, step)
            if step.writes_cache_only:
                return attended
            x = add_attention(x, attended)
            return norm(add_mlp(x, mlp(x, step)))

        return forward
