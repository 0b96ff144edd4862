"""How the Triton GEMM is launched, depending on its shape.

The settings follow from the sizes of registers and shared memory. They have not been timed.
"""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """One program's share of the output, in GEMMs of up to `max_tokens` tokens."""

    max_tokens: int
    tokens: int
    columns: int
    warps: int
    stages: int
    """How many steps of weights are on their way from memory, the current one included."""
    occupancy: int
    """Split-K divides the rows until there are this many programs for each multiprocessor."""
    max_splits: int

    def launch_options(self) -> dict[str, int]:
        sizes = {"TOKENS": self.tokens, "COLUMNS": self.columns}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


# Beyond the last entry, dequantizing once for cuBLAS costs less than doing it for each token tile.
_TENSOR_CORE_TILES = (
    Tile(16, tokens=16, columns=64, warps=4, stages=4, occupancy=4, max_splits=8),
    Tile(32, tokens=32, columns=128, warps=4, stages=3, occupancy=2, max_splits=8),
    Tile(256, tokens=64, columns=128, warps=8, stages=3, occupancy=2, max_splits=4),
)
_FLOAT32_TILES = (Tile(32, tokens=16, columns=32, warps=4, stages=2, occupancy=4, max_splits=8),)

MIN_SPLIT_STEPS = 2
"""With fewer steps, a split has nothing to do while its weights load."""


def tiles_for(dtype: torch.dtype) -> tuple[Tile, ...]:
    return _FLOAT32_TILES if dtype == torch.float32 else _TENSOR_CORE_TILES


def split_count(tile: Tile, tiles: int, steps: int, multiprocessors: int) -> int:
    """The split-K factor, rounded down so that all programs run at once and fit in scratch."""
    room = split_programs(tile, multiprocessors) // tiles
    return max(min(room, steps // MIN_SPLIT_STEPS, tile.max_splits), 1)


def split_programs(tile: Tile, multiprocessors: int) -> int:
    """The most programs that a launch with splits has."""
    return tile.occupancy * multiprocessors
