"""The frequencies of rotary position embeddings, and the ways of stretching them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.checkpoint import Config
from text_generation_server.checkpoint.rope import DEFAULT_BASE


class Waves(NamedTuple):
    frequencies: Tensor
    """float32 radians per position, one for each pair of a head's elements that is rotated."""
    magnitude: float = 1.0


@dataclass(frozen=True)
class Rope:
    settings: Config
    head_size: int
    positions: int
    """The config's `max_position_embeddings`."""

    def __post_init__(self) -> None:
        if self.kind not in _SCALINGS:
            expected = f"one of {', '.join(_SCALINGS)}; no other is supported"
            raise self.settings.invalid("rope_type", expected)
        if not 0 < self.width <= self.head_size or self.width % 2:
            expected = f"an even share of a head of {self.head_size}"
            raise self.settings.invalid("partial_rotary_factor", expected)
        for length in (self.default_positions, self.max_positions):
            self.waves(length)  # Finds a bad setting before the weights are read.

    @property
    def kind(self) -> str:
        return self.settings.text("rope_type")

    @property
    def width(self) -> int:
        return int(self.head_size * self.positive("partial_rotary_factor", 1.0))

    @property
    def base(self) -> float:
        return self.positive("rope_theta", DEFAULT_BASE)

    @property
    def original_positions(self) -> float:
        return self.positive("original_max_position_embeddings", self.positions)

    @property
    def factor(self) -> float:
        is_implied = self.kind in ("yarn", "longrope")
        return self.positive(
            "factor", self.positions / self.original_positions if is_implied else None
        )

    @property
    def max_positions(self) -> int:
        if self.kind == "dynamic":
            return max(self.positions, int(self.positions * self.factor))
        if self.kind == "yarn":
            return max(self.positions, int(self.original_positions * self.factor))
        return self.positions

    @property
    def default_positions(self) -> int:
        """The longest context whose frequencies are those of a short one."""
        if self.kind == "longrope":
            return min(self.positions, math.ceil(self.original_positions))
        return self.positions if self.kind == "dynamic" else self.max_positions

    def waves(self, length: int) -> Waves:
        """For contexts of up to `length` tokens."""
        return _SCALINGS[self.kind](self, length)

    def unscaled(self, base: float | None = None) -> Tensor:
        return 1.0 / (base or self.base) ** (torch.arange(0, self.width, 2) / self.width)

    def slowed(self, shares: Tensor) -> Tensor:
        """Each frequency, from as it is at a share of 0, to divided by the factor at 1."""
        return torch.lerp(self.unscaled(), self.unscaled() / self.factor, shares.clamp(0, 1))

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.settings.number(key, default)
        if not 0 < value < math.inf:
            raise self.settings.invalid(key, "a positive number")
        return value


def _dynamic(rope: Rope, length: int) -> Waves:
    """Raises the base, until the longest wave is stretched by as much as the context asks."""
    stretch = 1 + rope.factor * max(length / rope.positions - 1, 0)
    return Waves(rope.unscaled(rope.base * stretch ** (rope.width / max(rope.width - 2, 1))))


def _llama3(rope: Rope, _: int) -> Waves:
    """Slows the waves that are longer than the original context, and leaves the short ones."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.original_positions * rope.unscaled() / math.tau
    return Waves(rope.slowed(((high - turns) / (high - low)).nan_to_num()))


def _yarn(rope: Rope, _: int) -> Waves:
    """Likewise, but blending by the index of the pair, and sharpening attention to make up."""
    if rope.base <= 1:
        raise rope.settings.invalid("rope_theta", "above 1")

    def pair_that_turns(times: float) -> float:
        return rope.width / 2 * math.log(rope.original_positions / math.tau / times, rope.base)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    first = pair_that_turns(rope.positive("beta_fast", 32))
    last = pair_that_turns(rope.positive("beta_slow", 1))
    if rope.settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.width - 1)
    shares = (torch.arange(rope.width // 2) - first) / (last - first or 1e-3)
    above, below = (rope.settings.number(key, 0) for key in ("mscale", "mscale_all_dim"))
    magnitude = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    return Waves(rope.slowed(shares), rope.positive("attention_factor", magnitude))


def _longrope(rope: Rope, length: int) -> Waves:
    """Divides each frequency by a learnt factor, from one list or the other."""
    key = "long_factor" if length > rope.original_positions else "short_factor"
    divisors = torch.tensor(rope.settings.numbers(key))
    if len(divisors) != rope.width // 2 or not (divisors > 0).all():
        raise rope.settings.invalid(key, f"a list of {rope.width // 2} positive numbers")
    magnitude = math.sqrt(1 + math.log(max(rope.factor, 1), max(rope.original_positions, 2)))
    return Waves(rope.unscaled() / divisors, rope.positive("attention_factor", magnitude))


_SCALINGS: dict[str, Callable[[Rope, int], Waves]] = {
    "default": lambda rope, _: Waves(rope.unscaled()),
    "linear": lambda rope, _: Waves(rope.unscaled() / rope.factor),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
