"""Which CUDA graphs to capture, and which batches each can be padded to."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from text_generation_server.backends.cuda.staging import wants_all_rows
from text_generation_server.backends.specs import Batch

# A mixed step is padded at most to the next multiple of this, which adds at most one of the GEMM's
# tiles of 32 tokens. More could cost the GPU more than a graph saves the host.
_PADDING_MULTIPLE = 64
# A longer step keeps the GPU busy for about as long as the host takes to launch its kernels.
_MIXED_TOKENS = (16, 32, 64, 128, 192, 256)
_MIXED_OUTPUTS = 128


class GraphSize(NamedTuple):
    """The rows, spans and rows of logits of a graph's pass, padding included."""

    tokens: int
    spans: int
    outputs: int

    @property
    def is_decode(self) -> bool:
        """Otherwise it is for mixed steps, where a span may be a prompt's chunk or have drafts."""
        return self.tokens == self.spans

    @property
    def max_query_length(self) -> int:
        """The longest that a span can be, since each of the others needs a row."""
        return self.tokens - self.spans + 1

    def holds(self, batch: Batch) -> bool:
        tokens, spans = len(batch.token_ids), len(batch.spans)
        if self.is_decode:
            return tokens == spans <= self.spans and wants_all_rows(batch)
        # Every unused span needs a padding row, and the padding rows need at least one span.
        return (
            0 < self.spans - spans <= self.tokens - tokens
            and len(batch.logits_indices) <= self.outputs
            and self.tokens <= -(-tokens // _PADDING_MULTIPLE) * _PADDING_MULTIPLE
        )


def graph_sizes(requested: Sequence[int] | None, num_slots: int) -> list[GraphSize]:
    """The graphs in order of preference. `requested` is `--cuda-graphs`, if that was given."""
    batches = _decode_batches(num_slots) if requested is None else requested
    # No batch has more requests than there are slots, so larger graphs shrink to that.
    decode = [GraphSize(size, size, size) for size in sorted({min(n, num_slots) for n in batches})]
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
    """Unused spans take rows from the real ones, so each size comes with several counts of them."""
    for tokens in _MIXED_TOKENS:
        stride = max(tokens // 4, 8)
        for requests in range(stride, tokens, stride):
            requests = min(requests, num_slots)
            # Draft tokens need logits and prompts do not, so this leaves room for some of them.
            outputs = min(tokens, max(2 * requests, _MIXED_OUTPUTS))
            yield GraphSize(tokens, requests + 1, outputs)
