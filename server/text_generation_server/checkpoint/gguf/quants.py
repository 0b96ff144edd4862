"""GGUF's quantized blocks as a `PackedWeight`, with exactly the file's values."""

from functools import cache

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.checkpoint.gguf import iquants, scalar_quants
from text_generation_server.checkpoint.gguf.block_layout import Array, BlockType
from text_generation_server.weights import NestedScales, PackedWeight
from text_generation_server.weights.bits import pack_rows, word_count
from text_generation_server.weights.packed import uniform_groups
from text_generation_server.weights.scales import Scales

TYPES = scalar_quants.TYPES | iquants.TYPES

_CHUNK_WEIGHTS = 1 << 18
"""Decoding makes many passes over its data, in pieces of this size so that they hit the cache."""
_MIN_CHUNK_ROWS = 64
"""The result is transposed, so fewer outputs would write only short runs of it."""

_NOTABLE_EXPANSION = 1.2


def decode(type_name: str, blocks: Tensor) -> PackedWeight:
    """`blocks` is uint8 [outputs, the bytes of whole blocks]. Damaged values raise ValueError."""
    block_type, outputs = TYPES[type_name], len(blocks)
    count, rest = divmod(blocks.shape[1], block_type.record.itemsize)
    if rest or not count:
        raise ValueError(f"its rows are not whole {type_name} blocks")
    words, tables = _allocate(block_type, count, outputs, "cpu")
    source = blocks.numpy()
    step = max(_MIN_CHUNK_ROWS, _CHUNK_WEIGHTS // (count * block_type.weights))
    for start in range(0, outputs, step):
        chunk = slice(start, start + step)
        rows = len(source[chunk])
        decoded = block_type.decode(source[chunk])
        packed = pack_rows(torch.from_numpy(decoded.codes.reshape(rows, -1)), block_type.bits)
        words.numpy()[:, chunk] = packed.numpy()
        for table, part in zip(tables, decoded[1:], strict=True):
            if table is not None and part is not None:
                table.numpy()[:, chunk] = part.reshape(rows, -1).T
    return _assemble(block_type, count, words, tables)


def meta_weight(type_name: str, in_features: int, out_features: int) -> PackedWeight:
    """What `decode` would return, on meta tensors. MXFP4's scales are taken to fit in float16."""
    block_type = TYPES[type_name]
    count, rest = divmod(in_features, block_type.weights)
    if rest or not count:
        raise ValueError(f"its rows are not whole {type_name} blocks")
    return _assemble(block_type, count, *_allocate(block_type, count, out_features, "meta"))


@cache
def note_expansion(type_name: str) -> None:
    """Logs, once for each type, if it takes clearly more memory than its size on disk."""
    block_type = TYPES[type_name]
    weights, tables = block_type.weights, block_type.one_block[1:]
    stored = 8 * block_type.record.itemsize / weights
    held = block_type.bits + 8 * sum(it.nbytes for it in tables if it is not None) / weights
    if held > _NOTABLE_EXPANSION * stored:
        logger.info(
            f"{type_name} weights take {held:.2f} bits each in memory and {stored:.2f} on disk, "
            "since the kernels need a code for each weight. Their values are unchanged"
        )


def _allocate(
    block_type: BlockType, count: int, outputs: int, device: str
) -> tuple[Tensor, list[Tensor | None]]:
    """The words and the tables of `count` blocks in each output, in the order of `Decoded`."""

    def table(part: Array) -> Tensor:
        dtype = torch.from_numpy(part).dtype
        return torch.empty(count * len(part), outputs, dtype=dtype, device=device)

    rows = word_count(count * block_type.weights, block_type.bits)
    words = torch.empty(rows, outputs, dtype=torch.int32, device=device)
    return words, [None if part is None else table(part) for part in block_type.one_block[1:]]


def _assemble(
    block_type: BlockType, count: int, words: Tensor, tables: list[Tensor | None]
) -> PackedWeight:
    scales, units, offsets, offset_units = tables
    assert scales is not None
    inputs = count * block_type.weights
    return PackedWeight(
        words,
        uniform_groups(inputs, inputs // len(scales), block_type.bits),
        block_type.read_scales(scales) if block_type.read_scales else _nested(scales, units),
        zeros=None,
        permutation=None,
        in_features=inputs,
        offsets=None if offsets is None else _nested(offsets, offset_units),
        codebook=block_type.codebook() if block_type.codebook else None,
    )


def _nested(table: Tensor, units: Tensor | None) -> Scales:
    return table if units is None else NestedScales(table, units, len(table) // len(units))
