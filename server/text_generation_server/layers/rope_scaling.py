"""RoPE's frequencies, under each of the scalings that extend a model's context."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.layers.rotary import Rope


class Frequencies(NamedTuple):
    inv_freq: Tensor
    """float32 radians per position, one for each pair of a head's elements that is rotated."""
    mscale: float = 1.0


def frequencies(rope: Rope, length: int) -> Frequencies:
    """For contexts of up to `length` tokens."""
    return _SCALINGS[rope.rope_type](rope, length)


def check(rope: Rope) -> None:
    """Raises for a setting that would fail at some context length."""
    if rope.rope_type not in _SCALINGS:
        expected = f"one of {', '.join(_SCALINGS)}; no other is supported"
        raise rope.settings.invalid("rope_type", expected)
    if not 0 < rope.width <= rope.head_size or rope.width % 2:
        expected = f"an even share of a head of {rope.head_size}"
        raise rope.settings.invalid("partial_rotary_factor", expected)
    for length in (rope.default_positions, rope.max_positions):
        frequencies(rope, length)


def _unscaled(rope: Rope, base: float | None = None) -> Tensor:
    return 1.0 / (base or rope.base) ** (torch.arange(0, rope.width, 2) / rope.width)


def _interpolated(rope: Rope, shares: Tensor) -> Tensor:
    """Each frequency: unscaled where its share is 0, and divided by the factor where it is 1."""
    return torch.lerp(_unscaled(rope), _unscaled(rope) / rope.factor, shares.clamp(0, 1))


def _dynamic(rope: Rope, length: int) -> Frequencies:
    """NTK scaling: raises the base until the longest wavelength fits the context."""
    stretch = 1 + rope.factor * max(length / rope.positions - 1, 0)
    return Frequencies(
        _unscaled(rope, rope.base * stretch ** (rope.width / max(rope.width - 2, 1)))
    )


def _llama3(rope: Rope, _: int) -> Frequencies:
    """Interpolates the wavelengths beyond the original context, and leaves the short ones."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    rotations = rope.original_positions * _unscaled(rope) / math.tau
    return Frequencies(_interpolated(rope, ((high - rotations) / (high - low)).nan_to_num()))


def _yarn(rope: Rope, _: int) -> Frequencies:
    """Like `_llama3`, but ramps by the index of the pair, and scales attention to make up."""
    if rope.base <= 1:
        raise rope.settings.invalid("rope_theta", "above 1")

    def pair_with_rotations(times: float) -> float:
        return rope.width / 2 * math.log(rope.original_positions / math.tau / times, rope.base)

    def temperature(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    first = pair_with_rotations(rope.positive("beta_fast", 32))
    last = pair_with_rotations(rope.positive("beta_slow", 1))
    if rope.settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.width - 1)
    shares = (torch.arange(rope.width // 2) - first) / (last - first or 1e-3)
    above, below = (rope.settings.number(key, 0) for key in ("mscale", "mscale_all_dim"))
    mscale = temperature(above) / temperature(below) if above and below else temperature(1)
    return Frequencies(_interpolated(rope, shares), rope.positive("attention_factor", mscale))


def _longrope(rope: Rope, length: int) -> Frequencies:
    """Divides each frequency by a learnt factor, from one list or the other."""
    key = "long_factor" if length > rope.original_positions else "short_factor"
    divisors = torch.tensor(rope.settings.numbers(key))
    if len(divisors) != rope.width // 2 or not (divisors > 0).all():
        raise rope.settings.invalid(key, f"a list of {rope.width // 2} positive numbers")
    mscale = math.sqrt(1 + math.log(max(rope.factor, 1), max(rope.original_positions, 2)))
    return Frequencies(_unscaled(rope) / divisors, rope.positive("attention_factor", mscale))


_SCALINGS: dict[str, Callable[[Rope, int], Frequencies]] = {
    "default": lambda rope, _: Frequencies(_unscaled(rope)),
    "linear": lambda rope, _: Frequencies(_unscaled(rope) / rope.factor),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
