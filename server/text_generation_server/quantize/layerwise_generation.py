"""Samples continuations from a model that is too large for memory, by reading it for each token."""

from collections.abc import Iterator
from itertools import islice

import torch

from text_generation_server.quantize.backward import draw
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.utils.progress import track


def generate_layerwise(
    model: LayerwiseModel, prompts: Iterator[list[int]], count: int, length: int, seed: int
) -> list[list[int]]:
    """Continues `count` prompts to `length` tokens, all in step, so that they share each read.

    A prompt that is longer than the others goes on with its own tokens while they sample theirs.
    """
    sequences = list(islice(prompts, count))
    embed, head, caches = model.embedding(), model.head(), model.caches.allocate(count)
    generator, start = torch.Generator().manual_seed(seed), 0
    for stop in track("Writing calibration text", range(min(map(len, sequences)), length)):
        x = embed(model.step(torch.tensor([each[start:stop] for each in sequences]), start, caches))
        for layer in range(model.layer_count):
            x = model.float_block(layer)(x)
        drawn, start = draw(head(x.total[:, -1]), generator).tolist(), stop
        for sequence, token in zip(sequences, drawn, strict=True):
            if len(sequence) == stop:
                sequence.append(token)
    return sequences
