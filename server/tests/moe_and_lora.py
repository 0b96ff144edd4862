"""Random experts and adapters, for comparing the backends."""

from dataclasses import replace

import torch

from packed_matrices import random_matrix
from text_generation_server.backends.specs import (
    Activation,
    Batch,
    LinearWeights,
    LoraWeights,
    MlpWeights,
    RoutingSpec,
    Span,
)
from text_generation_server.weights import DenseWeight

FEATURES = 64


def dense(inputs, outputs, dtype=torch.float32):
    return DenseWeight((torch.randn(outputs, inputs) / inputs**0.5).to(dtype))


def fused_expert(index):
    """As GPTQ and AWQ store them. From the fourth on they are wider, as padded groups make them."""
    blocks = 2 if index < 3 else 3
    up = random_matrix([(32, 4)] * 2, 2 * 32 * blocks, zeros=True)
    down = random_matrix([(32, 4)] * blocks, FEATURES, zeros=True)
    return MlpWeights(LinearWeights([up]), Activation("silu", True), LinearWeights([down]))


def permuted_expert(index):
    """As EXL2 stores them: each matrix has its own widths and order. Odd ones have padded rows."""
    gate = random_matrix([(32, 5), (32, 2 + index % 3)], 64, scales=64, permuted=True)
    up = random_matrix([(32, 6)] * (2 + index % 2), 64, scales=64, permuted=True)
    up = replace(up, permutation=up.permutation % FEATURES, in_features=FEATURES)
    down = random_matrix([(64, 3 + index % 2)], FEATURES, scales=FEATURES, permuted=True)
    return MlpWeights(LinearWeights([gate, up]), Activation("silu", True), LinearWeights([down]))


def dense_expert(index):
    """With everything optional, and no width that is whole tiles."""
    gate, up = (dense(FEATURES, 37, torch.bfloat16) for _ in range(2))
    return MlpWeights(
        LinearWeights([gate, up], torch.randn(74)),
        Activation("gelu_tanh", True, torch.rand(37)),
        LinearWeights([dense(37, FEATURES, torch.float16)], torch.randn(FEATURES)),
    )


def mixed_expert(index):
    """No two neighbours are stored alike, and the last kind has a packed gate and a dense up."""
    if index % 3 < 2:
        return (fused_expert, permuted_expert)[index % 3](index)
    (gate, _), down = (mlp := permuted_expert(index)).up.matrices, mlp.down
    return MlpWeights(LinearWeights([gate, dense(FEATURES, 64)]), mlp.activation, down)


EXPERTS = {
    "fused": fused_expert,
    "permuted": permuted_expert,
    "dense": dense_expert,
    "mixed": mixed_expert,
}


def random_experts(kind, count=5):
    torch.manual_seed(0)
    return [EXPERTS[kind](index) for index in range(count)]


def random_updates(inputs, columns):
    """Adapter 1 changes all but a middle part, 2 nothing, and 3 that part at a higher rank."""

    def update(adapter, start, stop, rank):
        a, b = torch.randn(inputs, rank) / inputs**0.5, torch.randn(rank, stop - start)
        return LoraWeights(adapter, start, a, b)

    torch.manual_seed(0)
    first, second = columns // 3, columns // 2
    return [update(1, second, columns, 3), update(3, first, second, 40), update(1, 0, first, 8)]


def batch_with(adapters, lengths, logits_indices=()):
    """A span for each adapter, in blocks of its own. Token ids count the rows."""
    spans = [
        Span(0, length, list(range(16 * index, 16 * index + 16)), adapter)
        for index, (adapter, length) in enumerate(zip(adapters, lengths, strict=True))
    ]
    return Batch(list(range(sum(lengths))), spans, list(logits_indices))


def moe(backend, mlps, top_k, renormalize):
    """From rows and the router's logits to the sum of their experts' outputs."""
    spec = RoutingSpec(top_k, renormalize)
    experts = backend.experts(mlps, spec)
    return lambda x, logits: experts(x, backend.route(spec, logits))
