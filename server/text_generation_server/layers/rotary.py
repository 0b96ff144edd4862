"""The frequencies of rotary position embeddings."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from text_generation_server.checkpoint import Config


def rotary_frequencies(rope: Config, head_size: int, default_fraction: float = 1.0) -> Tensor:
    """float32 radians per position, one for each pair of a head's elements that is rotated."""
    kind = rope.text("rope_type")
    if kind not in _SCALINGS:
        raise rope.invalid("rope_type", f"one of {', '.join(_SCALINGS)}; no other is supported")
    width = int(head_size * rope.number("partial_rotary_factor", default_fraction))
    if not 0 < width <= head_size or width % 2:
        raise rope.invalid("partial_rotary_factor", f"an even share of a head of {head_size}")
    base = rope.number("rope_theta", 10_000.0)
    return _SCALINGS[kind](rope, 1.0 / base ** (torch.arange(0, width, 2) / width))


def _llama3(rope: Config, frequencies: Tensor) -> Tensor:
    """Slows the waves that are longer than the original context, and leaves the short ones."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.number("original_max_position_embeddings") * frequencies / math.tau
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / rope.number("factor"), frequencies, kept)


_SCALINGS: dict[str, Callable[[Config, Tensor], Tensor]] = {
    "default": lambda _, frequencies: frequencies,
    "linear": lambda rope, frequencies: frequencies / rope.number("factor"),
    "llama3": _llama3,
}
