"""How a tile's bits become 16 x 16 values.

At K bits a weight, a tile is 8 K little-endian uint32 words. In order, each from its most
significant bit, they form a ring of 256 K bits. The state of position p is the 16 bits that end
before bit `floor((p + 1) K)`, so neighbours overlap, but all can be read at once. A codebook is a
hash from a state to a value with a roughly normal distribution.

With its bits named p7 to p0, position p is at row `8 p1 + 4 p4 + 2 p3 + p0` and column
`8 p2 + (p >> 5)`, which is the order in which tensor cores take a fragment.
"""

from functools import cache
from typing import Literal

import torch
from torch import Tensor

Codebook = Literal["3inst", "mcg", "mul1"]

TILE = 16
STATE_BITS = 16

MULTIPLIERS: dict[Codebook, int] = {"3inst": 89_226_354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
"""A state's hash is its product with this, plus the increment, in 32 bits."""
INCREMENTS: dict[Codebook, int] = {"3inst": 64_248_484, "mcg": 0, "mul1": 0}

HALVES_MASK, HALVES_FLIPS = 0x8FFF8FFF, 0x3B603B60
"""In `3inst` and `mcg`, the value is the sum of the two fp16 halves of `(hash & mask) ^ flips`."""
BYTES_STEP = 887 / 131_072
BYTES_OFFSET = 1024 * BYTES_STEP - 10.3828125
"""In `mul1`, the value is `step * (the sum of the hash's bytes) + offset`."""


def rates(codebook: Codebook) -> list[float]:
    """The bits per weight that a codebook may have."""
    return sorted([*range(1, 9), *((1.5, 2.5, 3.5) if codebook == "mul1" else ())])


def decode(tiles: Tensor, codebook: Codebook) -> Tensor:
    """int16 [A, B, 16 K] to float16 [16 A, 16 B]."""
    tile_rows, tile_columns, length = tiles.shape
    # Tiles go along the last axis, so that every pass below runs over contiguous memory.
    pairs = torch.unflatten(tiles.flatten(0, 1).T.int(), 0, (-1, 2))
    halves = pairs.flip(1).flatten(0, 1).contiguous()
    windows = (halves.roll(1, 0) << STATE_BITS) | (halves & 0xFFFF)
    last_halves, shifts = _places(length, tiles.device)
    states = windows.index_select(0, last_halves)
    states >>= shifts
    states &= 0xFFFF
    values = codebook_values(codebook, tiles.device).index_select(0, states.flatten())
    by_place = values.view(TILE, TILE, tile_rows, tile_columns)
    return by_place.permute(2, 0, 3, 1).reshape(TILE * tile_rows, TILE * tile_columns)


@cache
def codebook_values(codebook: Codebook, device: torch.device) -> Tensor:
    """float16 [65536]: the value of each state. float32 holds each exactly until it is rounded."""
    hashes = torch.arange(1 << STATE_BITS) * MULTIPLIERS[codebook] + INCREMENTS[codebook]
    if codebook == "mul1":
        values = hashes.int().view(torch.uint8).view(-1, 4).sum(1) * BYTES_STEP + BYTES_OFFSET
    else:
        pairs = ((hashes & HALVES_MASK) ^ HALVES_FLIPS).int().view(torch.float16)
        values = pairs.view(-1, 2).float().sum(1)
    return values.half().to(device)


@cache
def _places(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each place, row by row: the half-word in which its state ends, and the bits after it."""
    p = torch.arange(TILE * TILE)
    rows = 8 * (p >> 1 & 1) + 2 * (p >> 3 & 3) + (p & 1)
    columns = 8 * (p >> 2 & 1) + (p >> 5)
    ends = ((TILE * rows + columns).argsort() + 1) * length // TILE
    return ((ends - 1) // STATE_BITS).to(device), (-ends % STATE_BITS).int()[:, None].to(device)
