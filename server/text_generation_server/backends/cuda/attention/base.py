"""What an attention kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from text_generation_server.backends.cuda.kernel import Kernel
from text_generation_server.backends.cuda.kv_cache import KvCache
from text_generation_server.backends.specs import AttentionSpec


class AttentionMetadata(NamedTuple):
    """A batch's spans as int32 tensors. Every row is in a span.

    A span that only pads a graph's batch sees no more than its own rows, and may have none.
    """

    query_starts: Tensor
    """[spans + 1]: each span's first row, then the number of tokens."""
    context_lengths: Tensor
    """[spans]: the positions that each span's last token sees, itself included."""
    block_tables: Tensor
    """[spans, entries]. Entries past a span's context are valid blocks with stale contents.

    So are those that lie wholly behind the window of its first token. Either may hold NaN.
    """
    max_query_length: int
    """In a graph this is only an upper bound, unless it is 1."""
    max_context_length: int
    """This is only an upper bound. In a graph it is the model's limit."""
    is_bidirectional: Tensor | None = None
    """[spans]: 1 for a bidirectional span, or else 0. It is None without any, as in every graph."""
    bidirectional_spans: int = 0
    """How many there are, which the host can read without waiting for the device."""

    def bidirectional_in(self, spec: AttentionSpec) -> Tensor | None:
        """`is_bidirectional`, or None if every span is causal in this layer."""
        return self.is_bidirectional if spec.allows_bidirectional else None


class AttentionKernel(Kernel[AttentionSpec], ABC):
    block_size: ClassVar[int]
    """The cache's block size must be a multiple of this."""
    warm_up_query_lengths: ClassVar[Sequence[int]] = (1, 2)
    """Batches with these `max_query_length`s compile all that the kernel will ever need.

    A layer that allows bidirectional spans needs those above 1 both with such a span and without.
    """

    @abstractmethod
    def attend(
        self,
        spec: AttentionSpec,
        queries: Tensor,
        cache: KvCache,
        batch: AttentionMetadata,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention over the cache, which already has the batch's own keys and values.

        `queries` is [tokens, query heads, head size], and the result [tokens, query heads, value
        size], both in the target's dtype. `sinks` is float32 [query heads], if the spec has them.
        """
