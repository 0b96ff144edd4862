"""Little-endian bit streams in int32 words, running down the first axis.

Value i of a column occupies bits `i * bits` to `i * bits + bits - 1` of that column's words.
There are no gaps, so values may straddle two words, and 32 values fill exactly `bits` words.
"""

import torch
from torch import Tensor

WORD_BITS = 32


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
    count = -(-len(values) * bits // WORD_BITS)
    words = values.new_zeros((count, values.shape[1]), dtype=torch.int32)
    for index in range(min(WORD_BITS, len(values))):
        word, shift = divmod(index * bits, WORD_BITS)
        field = values[index::WORD_BITS].to(torch.int32)
        words[word::bits][: len(field)] |= field << shift
        if shift + bits > WORD_BITS:
            words[word + 1 :: bits][: len(field)] |= field >> (WORD_BITS - shift)
    return words
