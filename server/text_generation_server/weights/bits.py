"""Little-endian bit streams in int32 words, running down the first axis.

Value i of a column occupies bits `i * bits` to `i * bits + bits - 1` of that column's words.
There are no gaps, so values may straddle two words, and 32 values fill exactly `bits` words.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

WORD_BITS = 32

CHUNK_WORDS = 16_384
"""Repacking makes many passes over its data, in pieces of this size so that they hit the cache."""


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // WORD_BITS)


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [R, N] to uint8 [R * 32 // bits, N]."""
    count = len(words) * WORD_BITS // bits
    values = words.new_empty((count, words.shape[1]), dtype=torch.uint8)
    for index in range(min(WORD_BITS, count)):
        word, shift = divmod(index * bits, WORD_BITS)
        target = values[index::WORD_BITS]
        low_bits = min(bits, WORD_BITS - shift)
        field = (words[word::bits][: len(target)] >> shift) & ((1 << low_bits) - 1)
        if low_bits < bits:
            high = words[word + 1 :: bits][: len(target)] & ((1 << (bits - low_bits)) - 1)
            field |= high << low_bits
        target.copy_(field)
    return values


def pack(values: Tensor, bits: int) -> Tensor:
    """Integers below `2 ** bits`, [K, N], to int32 [ceil(K * bits / 32), N]."""
    count = word_count(len(values), bits)
    words = values.new_zeros((count, values.shape[1]), dtype=torch.int32)
    for index in range(min(WORD_BITS, len(values))):
        word, shift = divmod(index * bits, WORD_BITS)
        field = values[index::WORD_BITS].to(torch.int32)
        words[word::bits][: len(field)] |= field << shift
        if shift + bits > WORD_BITS:
            words[word + 1 :: bits][: len(field)] |= field >> (WORD_BITS - shift)
    return words


def unpack_columns(words: Tensor, bits: int) -> Tensor:
    """`unpack` for streams that run along the second axis."""
    if 8 % bits:
        return unpack(words.T.contiguous(), bits).T.contiguous()
    packed = words.contiguous().view(torch.uint8)  # No value straddles bytes: far fewer passes.
    fields = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(1)


def pack_columns(values: Tensor, bits: int) -> Tensor:
    """`pack` for streams that run along the second axis."""
    return pack(values.T.contiguous(), bits).T.contiguous()


def pack_rows(values: Tensor, bits: int) -> Tensor:
    """`pack(values.T, bits)` for uint8 [N, K] on the CPU, in far fewer passes. 32 must divide K."""
    source = values.contiguous().numpy()
    words = torch.empty(word_count(source.shape[1], bits), len(source), dtype=torch.int32)
    step = max(16, 16 * CHUNK_WORDS // source.shape[1])
    for start in range(0, len(source), step):
        streams = _squeezed(source[start : start + step], bits)
        words.numpy()[:, start : start + step] = streams.view(np.int32).T
    return words


def _squeezed(fields: NDArray[Any], bits: int) -> NDArray[Any]:
    """Closes the gap between neighbouring fields, until each is a whole number of bytes."""
    while bits % 8:
        size = fields.itemsize
        pairs = fields.view(f"u{2 * size}")
        low = pairs & ((1 << bits) - 1)
        low |= (pairs >> (8 * size - bits)) & (((1 << bits) - 1) << bits)
        fields, bits = low, 2 * bits
    if bits == 8:
        return fields.astype(np.uint8, copy=False)
    kept = np.dtype({"names": ["low"], "formats": [f"V{bits // 8}"], "itemsize": fields.itemsize})
    return fields.view(kept)["low"].copy().view(np.uint8)


def gather(words: Tensor, bits: int, rows: Tensor) -> Tensor:
    """`pack(unpack(words)[rows])` for a multiple of 32 rows, on the CPU, with no unpacked copy."""
    source = words.numpy().view(np.uint32)
    columns = source.shape[1]
    first_words, shifts = np.divmod(rows.numpy().reshape(-1, WORD_BITS) * bits, WORD_BITS)
    shifts = shifts.astype(np.uint32)[:, :, None]
    result = np.empty((len(shifts), bits, columns), np.uint32)
    step = max(1, 2 * CHUNK_WORDS // columns)
    for start in range(0, len(result), step):
        blocks = slice(start, start + step)
        planes = np.zeros((bits, len(result[blocks]), columns), np.uint32)
        for index in range(WORD_BITS):
            first, shift = first_words[blocks, index], shifts[blocks, index]
            field = source.take(first, axis=0)
            field >>= shift
            if WORD_BITS % bits:  # The mask drops these bits unless the value straddles words.
                field |= source.take(first + 1, axis=0, mode="clip") << (WORD_BITS - shift)
            field &= (1 << bits) - 1
            word, offset = divmod(index * bits, WORD_BITS)
            if offset + bits > WORD_BITS:
                planes[word + 1] |= field >> (WORD_BITS - offset)
            field <<= offset
            planes[word] |= field
        result[blocks] = planes.transpose(1, 0, 2)
    return torch.from_numpy(result.view(np.int32)).flatten(0, 1)
