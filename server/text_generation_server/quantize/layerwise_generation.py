"""Samples continuations from a model that is too large for memory, by reading it for each token."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.progress import Progress

_BATCH_SIZE = 64
"""Sequences that share each read of the model. This bounds the KV cache, which is float32."""


def generate_layerwise(
    model: LayerwiseModel, prompts: Iterator[list[int]], count: int, length: int, seed: int
) -> list[list[int]]:
    """Continues `count` prompts to `length` tokens."""
    sequences, generator = list(islice(prompts, count)), torch.Generator().manual_seed(seed)
    progress = Progress("Writing calibration text", sum(length - len(each) for each in sequences))
    for first in range(0, count, _BATCH_SIZE):
        _extend(model, sequences[first : first + _BATCH_SIZE], length, generator, progress)
    return sequences


def _extend(
    model: LayerwiseModel,
    sequences: list[list[int]],
    length: int,
    generator: torch.Generator,
    progress: Progress,
) -> None:
    """All advance in step. A long prompt goes on with its own tokens while the others sample."""
    embed, head, caches = model.embedding(), model.head(), model.caches.allocate(len(sequences))
    start = 0
    for stop in range(min(map(len, sequences)), length):
        x = embed(model.step(torch.tensor([each[start:stop] for each in sequences]), start, caches))
        for layer in range(model.layer_count):
            x = model.float_block(layer)(x)
        drawn, start = draw(head(x.total[:, -1]), generator).tolist(), stop
        for sequence, token in zip(sequences, drawn, strict=True):
            if len(sequence) == stop:
                sequence.append(token)
                progress.advance(1)


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Samples a token for each row. The noise comes from the CPU, whatever the device."""
    cumulative = logits.softmax(-1).cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise UserError("The model's logits are not finite; check its weights")
    noise = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    return torch.searchsorted(cumulative, noise * cumulative[:, -1:])[:, 0]
