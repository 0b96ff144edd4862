"""GGUF's block types, against the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from logged import logged_from
from text_generation_server.checkpoint.gguf import quants
from text_generation_server.weights import NestedScales

NAMES = list(quants.TYPES)
WRITTEN_BY_THE_PACKAGE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"]


def sizes(name):
    """The weights and the bytes of a block."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


def reference(name, blocks):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))


def random_blocks(name, outputs, inputs):
    """Random bytes, without the blocks whose scales are impossible."""
    weights, size = sizes(name)
    count = outputs * inputs // weights
    blocks = np.random.default_rng(0).integers(256, size=(2 * count + 16, size), dtype=np.uint8)
    if name == "NVFP4":
        blocks[:, :4] %= 0x7F
    is_finite = reference(name, blocks).isfinite().all(dim=1).numpy()
    if name == "MXFP4":
        is_finite &= blocks[:, 0] != 255
    return blocks[is_finite][:count].reshape(outputs, -1)


def decode(name, blocks):
    return quants.decode(name, torch.from_numpy(blocks))


def tensors_of(matrix):
    tables = [table for table in (matrix.scales, matrix.offsets) if table is not None]
    parts = [(it.codes, it.units) if isinstance(it, NestedScales) else (it,) for it in tables]
    return [matrix.words, *(tensor for part in parts for tensor in part)]


@pytest.mark.parametrize("name", NAMES)
def test_random_bytes_decode_exactly(name):
    blocks = random_blocks(name, 350, 768)  # More than one chunk, and the last is short.
    assert decode(name, blocks).dequantize().T.equal(reference(name, blocks))


@pytest.mark.parametrize("name", WRITTEN_BY_THE_PACKAGE)
def test_quantized_weights_decode_exactly(name):
    weights = np.random.default_rng(0).normal(0, 0.02, (9, 512)).astype(np.float32)
    weights[3, :256] = 0
    blocks = gguf.quantize(weights, gguf.GGMLQuantizationType[name])
    assert decode(name, blocks).dequantize().T.equal(reference(name, blocks))


@pytest.mark.parametrize("name", NAMES)
def test_a_view_of_one_block_decodes(name):
    blocks = random_blocks(name, 3, 768)
    weights, size = sizes(name)
    decoded = decode(name, blocks[1:2, size : 2 * size]).dequantize().T
    assert decoded.equal(reference(name, blocks)[1:2, weights : 2 * weights])


@pytest.mark.parametrize("name", NAMES)
def test_the_meta_weight_has_the_same_structure(name):
    blocks = random_blocks(name, 5, 512)
    if name == "MXFP4":
        blocks[:, ::17] = 120
    real, meta = decode(name, blocks), quants.meta_weight(name, 512, 5)
    assert all(tensor.is_meta for tensor in tensors_of(meta))
    assert [(it.shape, it.dtype) for it in tensors_of(meta)] == [
        (it.shape, it.dtype) for it in tensors_of(real)
    ]
    assert meta.concat_refusal(real) is None
    assert meta.codebook is real.codebook


@pytest.mark.parametrize("name", NAMES)
def test_a_type_keeps_its_size_or_says_so_once(name):
    weights, size = sizes(name)
    stored = 8 * size / weights
    held = 8 * sum(it.nbytes for it in tensors_of(quants.meta_weight(name, 4096, 1))) / 4096
    quants.note_expansion.cache_clear()
    with logged_from("INFO") as lines:
        quants.note_expansion(name)
        quants.note_expansion(name)
    if name.startswith(("IQ1", "IQ2", "IQ3", "TQ1")):
        (line,) = lines
        assert line.startswith(
            f"{name} weights take {held:.2f} bits each in memory and {stored:.2f}"
        )
    else:
        assert held <= 1.2 * stored
        assert not lines


@pytest.mark.parametrize("name", NAMES)
def test_damage_is_refused_or_decodes_to_finite_weights(name):
    """Each pair of bytes in turn is set to 0xFF, which is NaN in every type of scale."""
    blocks, size, refusals = random_blocks(name, 2, 256), sizes(name)[1], 0
    # IQ1_M's scale is spread over its last eight bytes.
    length = 8 if name == "IQ1_M" else 2
    for start in range(0, size, 2):
        damaged = blocks.copy()
        damaged[1, start : start + length] = 0xFF
        try:
            matrix = decode(name, damaged)
        except ValueError as error:
            assert "a scale is" in str(error)
            refusals += 1
        else:
            assert matrix.scales.float().isfinite().all()
            assert matrix.offsets is None or matrix.offsets.float().isfinite().all()
    assert refusals


def test_rows_must_be_whole_blocks():
    with pytest.raises(ValueError, match="not whole Q4_K blocks"):
        quants.decode("Q4_K", torch.zeros(2, 145, dtype=torch.uint8))
    with pytest.raises(ValueError, match="not whole Q4_K blocks"):
        quants.meta_weight("Q4_K", 576, 2)
