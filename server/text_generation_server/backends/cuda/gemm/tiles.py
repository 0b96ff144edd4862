"""How the Triton GEMM is launched, depending on the GPU and on the number of tokens.

The settings follow from the sizes of registers and shared memory. They have not been timed.
"""

from functools import cache
from typing import NamedTuple

import torch

from text_generation_server.backends.cuda.gemm.layout import LINE_WORDS, STEP_ROWS, THREADS
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import WIDTHS

MAX_OCCUPANCY = 4
"""More programs on a multiprocessor would hide no more latency, and add partial sums."""
MAX_REGISTERS = 255
"""The most that a thread can have."""

_MAX_PREFETCHED_STEPS = 4


class Tile(NamedTuple):
    """One program's tokens, in GEMMs of up to `max_tokens` tokens."""

    max_tokens: int
    tokens: int
    min_steps: int
    """A shorter stripe would spend more on its partial sums than on its weights."""
    prefetch_bytes: int = 0
    """The shared memory for steps that are on their way."""
    max_registers: int | None = None

    def launch_options(self, table_words: int = 2) -> dict[str, object]:
        """`table_words` is how many words of scales and the like a thread loads in a step."""
        return {
            "TOKENS": self.tokens,
            "STAGES": _stages(self, table_words),
            "num_warps": THREADS // 32,
            "maxnreg": self.max_registers,
        }


@cache  # Every launch outside a graph asks for these.
def _stages(tile: Tile, table_words: int) -> tuple[int, ...]:
    """By width, the depth of the pipeline: the current step, and those that are prefetched."""
    besides_weights = 2 * STEP_ROWS * tile.tokens + 4 * THREADS * table_words
    step_bytes = (4 * LINE_WORDS * bits + besides_weights for bits in range(max(WIDTHS) + 1))
    return tuple(1 + min(tile.prefetch_bytes // it, _MAX_PREFETCHED_STEPS) for it in step_bytes)


class Tiling(NamedTuple):
    """Beyond the last tile, dequantizing once for cuBLAS costs less than for each token tile."""

    tiles: tuple[Tile, ...]
    operand_dtype: torch.dtype

    @property
    def is_scaled(self) -> bool:
        return self.operand_dtype == torch.float16

    def tile_for(self, tokens: int) -> Tile | None:
        return next((tile for tile in self.tiles if tokens <= tile.max_tokens), None)


# Two programs with 48 KiB each fit in the 100 KiB of a consumer GPU's multiprocessor. From 32
# tokens on the tensor cores set the pace, so a larger tile would only run out of registers.
_TENSOR_CORES = Tiling(
    (
        Tile(8, tokens=8, min_steps=2, prefetch_bytes=48 << 10, max_registers=128),
        Tile(16, tokens=16, min_steps=2, prefetch_bytes=48 << 10, max_registers=128),
        Tile(256, tokens=32, min_steps=4, prefetch_bytes=48 << 10, max_registers=168),
    ),
    torch.float16,
)
_MATRIX_VECTOR = Tiling(
    (Tile(1, tokens=1, min_steps=2), Tile(32, tokens=4, min_steps=2)), torch.float32
)


def tiling_for(target: Target) -> Tiling:
    """Triton uses tensor cores only from compute capability 8.0 on."""
    if target.dtype == torch.float32 or target.capability < (8, 0):
        return _MATRIX_VECTOR
    return _TENSOR_CORES


def grid(tile: Tile, tokens: int, steps: int, resident: int) -> tuple[int, int]:
    """(stripes, token tiles) for `steps` in all, when the GPU holds `resident` programs at once.

    The grid is one wave. So the token tiles of a stripe run together, and share its weights in L2.
    """
    token_tiles = -(-tokens // tile.tokens)
    return max(min(resident // token_tiles, steps // tile.min_steps), 1), token_tiles
