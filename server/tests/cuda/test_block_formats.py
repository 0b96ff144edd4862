"""GGUF, FP8, FP4 and NF4 from their readers to Triton's kernels, against their own libraries."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cuda_steps import cuda_model
from cuda_steps import torch_elementwise as torch_elementwise
from float_fixtures import FLOATS, MODELS, SETTINGS, layer, open_layer
from gguf_files import NAMES, SPLIT, expected_values, gguf_path
from passes import all_logits
from text_generation_server.backends.cuda.embedding.kernels import TritonEmbedding
from text_generation_server.backends.cuda.gemm.triton_kernel import TritonGemm
from text_generation_server.checkpoint.gguf import quants

TRITON = {"matrix_kernel": "triton"}


def every(names, *usual):
    assert set(usual) <= set(names)
    return [pytest.param(it, marks=() if it in usual else pytest.mark.exhaustive) for it in names]


def assert_multiplies(make_target, matrix, weights):
    """On tensor cores, each weight is within float16's rounding."""
    target = make_target(torch.bfloat16)
    x = torch.randn(3, len(weights), generator=torch.Generator().manual_seed(0)).bfloat16()
    output = torch.empty(len(x), weights.shape[1], device=target.device)
    TritonGemm(target).bind(matrix, None)(x.to(target.device), output)
    x, weights = x.double(), weights.double()
    spread = (x.square() @ weights.square()).sqrt()
    assert ((output.cpu() - x @ weights).abs() <= 3 * torch.finfo(torch.float16).eps * spread).all()


def plausible_blocks(name, outputs, inputs):
    """Random bytes that decode to weights of a usual size, and those weights."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = outputs * inputs // weights
    blocks = np.random.default_rng(0).integers(256, size=(100 * count, size), dtype=np.uint8)
    if name == "NVFP4":
        blocks[:, :4] %= 0x7F  # These are its scales, which may be neither negative nor NaN.
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
    largest = np.abs(values).max(axis=1)
    kept = np.flatnonzero((largest > 0.01) & (largest < 10))[:count]
    return (torch.from_numpy(it[kept].reshape(outputs, -1)) for it in (blocks, values))


@pytest.mark.parametrize("name", every(quants.TYPES, "Q4_0", "IQ3_S", "IQ1_M", "MXFP4"))
def test_a_gguf_type(make_target, device, name):
    blocks, rows = plausible_blocks(name, 5, 512)
    matrix = quants.decode(name, blocks)
    assert_multiplies(make_target, matrix, rows.T)
    look_up = TritonEmbedding(make_target()).bind(matrix)
    assert look_up(torch.tensor([4], dtype=torch.int32, device=device)).cpu().equal(rows[4:])


@pytest.mark.parametrize("name", every(SETTINGS, "ct-fp8-block", "ct-nvfp4"))
def test_a_float_format(make_target, tmp_path, name):
    parts, weights = layer(name)
    matrix = open_layer(tmp_path, parts, SETTINGS[name]).matrix("layer", *weights.shape)
    assert_multiplies(make_target, matrix, weights)


@pytest.mark.usefixtures("torch_elementwise")
@pytest.mark.parametrize("name", every(NAMES, SPLIT))
def test_a_gguf_model(name):
    model, expected = cuda_model(gguf_path(name), **TRITON), expected_values(name)
    logits = all_logits(model, expected["input_ids"].tolist())[-len(expected["logits"]) :]
    torch.testing.assert_close(logits.cpu(), expected["logits"], atol=2e-4, rtol=0)
    assert name != SPLIT or "triton for embeddings" in model.backend.description


@pytest.mark.usefixtures("torch_elementwise")
@pytest.mark.parametrize("name", every(MODELS, "qwen3-moe-fp8", "llama-nvfp4"))
def test_a_model_in_a_float_format(name):
    model = cuda_model(FLOATS / "models" / name, **TRITON)
    expected = load_file(FLOATS / "models" / f"{name}.expected.safetensors")
    logits = all_logits(model, expected["input_ids"][:4].tolist())
    torch.testing.assert_close(logits.cpu(), expected["logits"][:4], atol=0.002, rtol=0)
    assert "triton for quantized matrices" in model.backend.description
