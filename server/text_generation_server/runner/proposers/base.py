"""What the runner needs of a model that proposes draft tokens."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from text_generation_server.backends.cache import Cache
from text_generation_server.backends.specs import Batch
from text_generation_server.runner.slots import Slot


class CompiledProposer(Protocol):
    """A proposer with its KV cache. In each method, `slots` has the slot of each span."""

    def observe(self, batch: Batch, slots: Sequence[Slot]) -> None:
        """Follows each pass of the target, once the slots have the tokens that it gave."""

    def can_draft(self, slot: Slot) -> bool:
        """Whether it has what it needs to draft from the slot's last token."""

    def draft(self, batch: Batch, slots: Sequence[Slot], depth: int) -> Tensor:
        """The proposer's logits for the token after each of the batch's `logits_indices`.

        At depth 0 a span has tokens that are certain. If it has logits, it ends with the slot's
        last token, which the target has yet to compute. At each later depth it is the one draft
        token that the pass before gave. Spans use the target's block tables, and have no state.
        """


class Proposer(Protocol):
    """A proposer's weights, bound to the target's backend. Every shard must get the same logits."""

    description: str
    """This names the proposer in the log."""
    max_positions: int
    block_bytes: int
    """What its KV cache adds to each block, leaving out layers that are in the target's caches."""
    relative_cost: float
    """Its weights' bytes as a share of the target's. The router starts from this, then measures."""
    catches_up: bool
    """Whether its KV cache is filled only by `draft`, from whichever position the router names.

    Otherwise `observe` keeps it up to date, and a span at depth 0 is always one token.
    """

    def compile(
        self, caches: Mapping[str, Cache], num_blocks: int, max_tokens: int, max_outputs: int
    ) -> CompiledProposer:
        """Allocates `num_blocks` of its own KV cache. `caches` are the target's."""
