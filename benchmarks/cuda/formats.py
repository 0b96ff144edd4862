"""Random matrices in the formats whose decoders differ most from EXL2's, for the sweep."""

from collections.abc import Iterator

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.rounding import NF4
from text_generation_server.checkpoint.gguf import quants
from text_generation_server.weights import PackedWeight
from text_generation_server.weights.bits import pack_rows
from text_generation_server.weights.codebooks import E4M3
from text_generation_server.weights.packed import uniform_groups

_GGUF_TYPES = ("Q4_K", "Q6_K", "IQ4_XS", "NVFP4")
_CODEBOOKS = {"NF4": (4, 64, NF4), "FP8": (8, 128, E4M3)}
"""The bits of a code, the inputs that share a float32 scale, and the codes' values."""


def random_matrices(inputs: int, outputs: int) -> Iterator[tuple[str, PackedWeight, int]]:
    """Each format's name, a matrix in it, and the bytes of its codes and scales."""
    for name in _GGUF_TYPES:
        block = quants.TYPES[name]
        blocks = _random_bytes(outputs, inputs // block.weights * block.record.itemsize)
        yield name, quants.decode(name, blocks), blocks.nbytes
    for name, (bits, group_size, codebook) in _CODEBOOKS.items():
        words = pack_rows(_random_bytes(outputs, inputs) & len(codebook) - 1, bits)
        groups = uniform_groups(inputs, group_size, bits)
        scales = torch.rand(len(groups), outputs)
        matrix = PackedWeight(words, groups, scales, None, None, inputs, codebook=codebook)
        yield name, matrix, words.nbytes + scales.nbytes


def _random_bytes(rows: int, columns: int) -> Tensor:
    """Without its two top bits, no byte can make an FP8 or a float16 infinite or NaN."""
    return torch.randint(1 << 6, (rows, columns), dtype=torch.uint8)
