"""The root of the tree: embeddings, a stack of blocks, a norm and a head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from loguru import logger

from text_generation_server.layers.attention import Attention
from text_generation_server.layers.base import Layer, Step
from text_generation_server.layers.block import Block
from text_generation_server.layers.embedding import Embedding
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.moe import MoE
from text_generation_server.layers.mtp import MtpHead
from text_generation_server.layers.norm import Norm
from text_generation_server.layers.per_layer_embedding import PerLayerEmbedding
from text_generation_server.layers.rotary import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.layers.base import Forward
    from text_generation_server.layers.bind import Loader
    from text_generation_server.weights import Weight


@dataclass(frozen=True, eq=False)
class Decoder(Layer):
    embedding: Embedding
    positions: Rope | Embedding
    """What limits the context: learned positions, or the RoPE of the layers that see furthest."""
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear
    is_tied: bool
    """Whether the embedding table serves as the head."""
    logit_cap: float | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    context_limit: int | None = None
    """A shorter context than `positions` allows, where the config asks for what we lack."""
    rename: Callable[[str], str | None] = str
    """From a tensor's stored name to its name in this tree, or to None if it has no effect."""
    mtp: MtpHead | None = None
    """The head that the checkpoint may have for drafting. `rename` leaves its tensors out."""

    @property
    def ropes(self) -> list[Rope]:
        found = [self.positions, *(attention.rope for attention in self.walk(Attention))]
        return [each for each in dict.fromkeys(found) if isinstance(each, Rope)]

    @property
    def dense_modules(self) -> list[str]:
        """The matrices that our quantizers leave alone: the routers, and those that ask for it."""
        marked = (linear for linear in self.walk(Linear) if linear.stays_dense)
        linears = (*(moe.router for moe in self.walk(MoE)), *marked)
        return list(dict.fromkeys((e.merged.whole if e.merged else e).name for e in linears))

    @property
    def max_positions(self) -> int:
        positions = self.positions
        longest = positions.max_positions if isinstance(positions, Rope) else positions.count
        return min(longest, self.context_limit or longest)

    @property
    def default_positions(self) -> int:
        """The longest context in which every answer is that of a short one."""
        if isinstance(self.positions, Rope):
            return min(self.positions.default_positions, self.max_positions)
        return self.max_positions

    def fit(
        self, checkpoint: Checkpoint, compare_head: bool = True, with_mtp: bool = False
    ) -> Decoder:
        """Gives the checkpoint's tensors this tree's names, and returns the tree as they tie it.

        As in transformers, the tensors have the last word on what is tied. Seeing that a stored
        head is no copy of the embeddings means reading both, which `compare_head` allows. The MTP
        head and its tensors stay only `with_mtp`.
        """
        mtp = self.mtp if with_mtp else None
        checkpoint.tensors.rename(lambda name: (mtp and mtp.rename(name)) or self.rename(name))
        return replace(self, mtp=mtp)._tie(checkpoint, compare_head)

    def _tie(self, checkpoint: Checkpoint, compare_head: bool) -> Decoder:
        head, embedding = self.head.name, self.embedding.name
        if not self.is_tied or not checkpoint.has(f"{head}.weight"):
            return self
        if not checkpoint.has_matrix(embedding):
            return replace(self, embedding=replace(self.embedding, name=head))
        if compare_head and checkpoint.has_own_head(head, embedding):
            logger.warning(f"Using {head} as stored, though the config ties it to the embeddings")
            return replace(self, is_tied=False)
        if not checkpoint.has_packed_parts(head):
            checkpoint.tensors.skip([f"{head}.weight"])
        return self

    def shares_embedding(self, checkpoint: Checkpoint) -> bool:
        """A quantized head is used even if the config says tied, as its converter intends."""
        return self.is_tied and not checkpoint.has_packed_parts(self.head.name)

    def bind_embedding(self, loader: Loader, table: Weight) -> Callable[[Step], Tensor]:
        """`table` is this shard's tokens, from `Loader.read_table`. Every shard gets all rows."""
        backend, positions = loader.backend, self.positions
        tokens = self.embedding.bind(loader, table)
        if isinstance(positions, Rope):
            return tokens
        learned = backend.position_embedding(
            loader.checkpoint.dense(positions.name, positions.width, positions.count)
        )
        return lambda step: backend.add(tokens(step), learned(step.batch))

    def bind_per_layer_inputs(self, loader: Loader) -> Callable[[Tensor, Step], Step]:
        """From the embeddings and a step to the step that the blocks get."""
        if self.per_layer_embedding is None:
            return lambda _, step: step
        return self.per_layer_embedding.bind(loader)

    def bind_head(self, loader: Loader, table: Weight) -> Forward:
        """From the final norm's output to the logits, all of which every shard gets."""
        backend, cap = loader.backend, self.logit_cap
        widths = list(map(len, loader.vocabulary(self.head.out_features)))
        tied = table if self.shares_embedding(loader.checkpoint) else None
        head = loader.linear(loader.read_head(self.head, tied))

        def logits(hidden: Tensor, step: Step) -> Tensor:
            whole = backend.all_gather(head(hidden, step), widths)
            return backend.soft_cap(whole, cap) if cap else whole

        return logits
