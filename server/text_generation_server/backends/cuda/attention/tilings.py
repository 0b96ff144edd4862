"""The shapes of the Triton attention kernels' tiles, by GPU, type and head size.

Each is chosen to fit the GPU's shared memory, and not to spill registers.
"""

from typing import NamedTuple

from text_generation_server.backends.cuda.kernel import Target

LARGEST_HEAD = 256


class Tiling(NamedTuple):
    tile_rows: int
    """A row is one query head of one token. All rows of a tile share one KV head."""
    tile_keys: int
    num_warps: int
    num_stages: int
    """The block table's loads take half of them, so five fetch one tile while another is used."""


def prefill_tiling(target: Target, head_size: int) -> Tiling:
    if _is_turing(target):  # A program has only 64 KiB of shared memory.
        return Tiling(64 if head_size <= 128 else 16, 32 if head_size <= 64 else 16, 8, 1)
    if _is_float32(target):
        return Tiling(32, 16, 8, 1)
    if head_size <= 128:
        return Tiling(128, 64, 8, 5)
    # Below sm_90 the operands are in registers, and a converted tile leaves room for fewer rows.
    is_crowded = target.cache_dtype.itemsize == 1 and target.capability < (9, 0)
    return Tiling(32 if is_crowded else 64, 32, 8, 3)


def decode_tiling(target: Target, head_size: int, group: int) -> Tiling:
    """`group` is the number of query heads for each KV head."""
    if _is_turing(target):
        # One warp multiplies a short tile in its registers, with no barrier and few padding rows.
        return Tiling(group if group <= 2 else 4, 8 if head_size <= 128 else 4, 1, 1)
    if _is_float32(target):
        return Tiling(16, 16, 4, 1)
    return Tiling(16, 64 if head_size <= 128 else 32, 4, 5)


def _is_turing(target: Target) -> bool:
    """Triton uses no tensor cores below sm_80."""
    return target.capability < (8, 0)


def _is_float32(target: Target) -> bool:
    return max(target.dtype.itemsize, target.cache_dtype.itemsize) == 4
