"""The embedding table and the output head, cut by token."""

from text_generation_server.backends.base import Backend, BatchOperation, Operation
from text_generation_server.checkpoint.cut import Cut
from text_generation_server.distributed.partition import partition_features
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.projection import Projection, StoredProjection


def load_vocabulary(
    backend: Backend, embedding: str, scale: float, head: StoredProjection, tied: bool
) -> tuple[BatchOperation, Operation]:
    """From tokens to rows, and from rows to logits. Every shard gets the whole of both results."""
    checkpoint, module, hidden_size, vocab_size, *_ = head
    shares = partition_features(vocab_size, backend.group.size)
    own, widths = shares[backend.group.rank], list(map(len, shares))
    cut = Cut(columns=slice(own.start, own.stop))

    table = checkpoint.dense(embedding, hidden_size, vocab_size, cut)
    embed = backend.embedding(table, scale, own.start if len(shares) > 1 else None)
    matrix = checkpoint.head(module, hidden_size, vocab_size, tied, cut) or table
    if checkpoint.is_quantized:
        matrix = backend.compact_head(matrix)
    bias = checkpoint.bias(module, vocab_size)
    project = Linear(backend, Projection(matrix, None if bias is None else bias[cut.columns]))
    return (
        lambda batch: backend.all_reduce(embed(batch)),
        lambda x: backend.all_gather(project(x), widths),
    )
