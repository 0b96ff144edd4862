"""Which CUDA graphs to capture, and which batches each can be padded to."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from text_generation_server.backends.cuda.staging import wants_all_rows
from text_generation_server.backends.specs import Batch

# A longer step keeps the GPU busy for about as long as the host takes to launch its kernels.
# Padding to the next of these adds at most one of the GEMM's tiles of 32 tokens.
_MIXED_TOKENS = (16, 32, 64, 128, 192, 256)
# Decode attention splits each context by the number of spans, so a few requests get few spans.
_MIXED_REQUESTS = (4, 32, 256)
# Draft tokens need logits and prompts do not. A graph has room for this many for each request.
_OUTPUTS_PER_REQUEST = 4
_FEWEST_OUTPUTS = 32


class GraphSize(NamedTuple):
    """The rows, spans and rows of logits of a graph's pass, padding included."""

    tokens: int
    spans: int
    outputs: int
    is_decode: bool = False
    """Otherwise it is for mixed steps, where a span may be a prompt's chunk or have drafts."""

    @property
    def max_query_length(self) -> int:
        return 1 if self.is_decode else self.tokens

    def holds(self, batch: Batch) -> bool:
        if any(span.is_bidirectional for span in batch.spans):
            return False  # A graph has captured the causal attention kernels.
        tokens, spans = len(batch.token_ids), len(batch.spans)
        if self.is_decode:
            return tokens == spans <= self.spans and wants_all_rows(batch)
        # The padding rows need a span of their own.
        has_room = tokens <= self.tokens and spans < self.spans
        return has_room and len(batch.logits_indices) <= self.outputs


def graph_sizes(requested: Sequence[int] | None, num_slots: int) -> list[GraphSize]:
    """The graphs in order of preference. `requested` is `--cuda-graphs`, if that was given."""
    batches = _decode_batches(num_slots) if requested is None else requested
    # No batch has more requests than there are slots, so larger graphs shrink to that.
    decode = [GraphSize(n, n, n, True) for n in sorted({min(size, num_slots) for size in batches})]
    return decode + (sorted(set(_mixed_sizes(num_slots))) if requested is None else [])


def describe_sizes(sizes: Sequence[GraphSize]) -> str:
    batches = ", ".join(str(size.tokens) for size in sizes if size.is_decode)
    mixed = [size.tokens for size in sizes if not size.is_decode]
    others = f", and {len(mixed)} for mixed steps of up to {max(mixed)} tokens" if mixed else ""
    return f"decode batches of {batches}{others}" if sizes else "no steps"


def _decode_batches(num_slots: int) -> Iterator[int]:
    """1, 2, 4, 8, 16, 24, then four even steps to each doubling: 32, 40, 48, 56, 64, 80, ...

    Up to 256, where cuBLAS takes over, they include every whole number of the GEMM's tiles.
    """
    size = 1
    while size < num_slots:
        yield size
        size += max(min(size, 8), 2 ** size.bit_length() // 8)
    yield num_slots


def _mixed_sizes(num_slots: int) -> Iterator[GraphSize]:
    for tokens, most in product(_MIXED_TOKENS, _MIXED_REQUESTS):
        requests = min(most, num_slots, tokens)
        outputs = min(max(_OUTPUTS_PER_REQUEST * requests, _FEWEST_OUTPUTS), tokens)
        yield GraphSize(tokens, requests + 1, outputs)
