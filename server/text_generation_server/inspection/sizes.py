"""The size of a loadable checkpoint's weights, from its headers alone: quick enough for a start."""

from collections import Counter
from typing import NamedTuple

from text_generation_server import models
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.weights import is_surplus, module_of
from text_generation_server.inspection.tensors import stored_modules
from text_generation_server.layers import Decoder, Embedding, Linear, Vector
from text_generation_server.layers.encoder import Encoder


class WeightSizes(NamedTuple):
    bits_per_weight: float
    """The average over the blocks' matrices, with their scales and tables."""
    stored_bytes: int
    """The total of all tensors that the model uses."""


def weight_sizes(checkpoint: Checkpoint, tree: Decoder | Encoder | None = None) -> WeightSizes:
    """A `tree` must have been fitted to the checkpoint. By default it is the config's decoder."""
    tree = tree or models.describe(checkpoint.config).fit(checkpoint, compare_head=False)
    sizes = {name: checkpoint.tensors.header(name).nbytes for name in checkpoint.tensors}
    matrix_bytes: Counter[str] = Counter()
    for name, size in sizes.items():
        if not name.endswith((".bias", "_bias")) and not is_surplus(name):
            matrix_bytes[module_of(name)] += size

    linears = (linear for block in tree.blocks for linear in block.walk(Linear))
    modules = stored_modules(linears, checkpoint)
    block_bytes = sum(
        checkpoint.quantized_bytes(module.name, module.in_features, module.out_features)
        or matrix_bytes[module.name]
        for module in modules
    )
    weights = sum(module.in_features * module.out_features for module in modules)

    outside = [table.name for table in tree.walk(Embedding)]
    if isinstance(tree, Encoder):
        heads = list(tree.classifier.walk(Linear)) if tree.classifier else []
        outside += [head.name for head in heads]
    else:
        heads = [tree.head]
        if tree.per_layer_embedding:
            outside.append(tree.per_layer_embedding.projection.name)
        if not tree.shares_embedding(checkpoint):
            outside.append(tree.head.name)
    vectors = [vector.name for vector in tree.walk(Vector)]
    vectors += [f"{module.name}.bias" for module in (*modules, *heads)]
    rest = sum(matrix_bytes[name] for name in outside) + sum(sizes.get(name, 0) for name in vectors)
    return WeightSizes(8 * block_bytes / weights, block_bytes + rest)
