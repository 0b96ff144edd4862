"""`--quantize` on a dense checkpoint gives the weights of the library that each name stands for."""

import math

import pytest
import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from float_fixtures import FLOATS, open_layer, part_of, regions
from logged import logged_from
from passes import all_logits, load
from random_models import save_random_model
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.fingerprint import Fingerprints
from text_generation_server.checkpoint.formats import LOAD_METHODS, on_load
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.bits import unpack

ROUNDED = load_file(FLOATS / "rounded.safetensors")
DENSE = ROUNDED["dense"]


def quantized(directory, dense, method):
    return open_layer(directory, {"weight": dense}, None, method).matrix("layer", *dense.T.shape)


def codes_of(matrix):
    return unpack(matrix.words, matrix.groups[0].bits).T


@pytest.mark.parametrize("method", ["bitsandbytes-nf4", "bitsandbytes-fp4"])
def test_four_bits_get_the_codes_of_bitsandbytes(method, tmp_path):
    matrix = quantized(tmp_path, DENSE, method)
    assert matrix.codebook.equal(ROUNDED[f"{method}.values"])
    assert matrix.scales.T.equal(ROUNDED[f"{method}.scales"])
    assert codes_of(matrix).equal(ROUNDED[f"{method}.codes"])


def test_eight_bits_get_the_codes_of_bitsandbytes(tmp_path):
    matrix = quantized(tmp_path, DENSE.half(), "bitsandbytes")
    assert (codes_of(matrix).int() - 128).equal(ROUNDED["bitsandbytes.codes"].int())
    assert matrix.scales.T.equal(ROUNDED["bitsandbytes.scales"] / 127)


def test_fp8_gets_the_weights_of_compressed_tensors(tmp_path):
    expected = ROUNDED["fp8.codes"].float() * ROUNDED["fp8.scales"]
    assert quantized(tmp_path, DENSE, "fp8").dequantize().T.equal(expected)


def test_eetq_divides_by_128_and_rounds_halves_away_from_zero(tmp_path):
    dense = torch.tensor([[128, -128, 0.5, -0.5, 2.5, -2.5, 2.4, 126.6], [0] * 8]) / 64
    expected = torch.tensor([[127, -128, 1, -1, 3, -3, 2, 127], [0] * 8]) / 64
    assert quantized(tmp_path, dense, "eetq").dequantize().T.equal(expected)


@pytest.mark.parametrize("inputs", [192, 160, 75])
@pytest.mark.parametrize("method", LOAD_METHODS)
def test_a_slice_has_the_weights_of_the_whole(method, inputs, tmp_path, monkeypatch):
    dense = DENSE[:, :inputs]
    whole = quantized(tmp_path, dense, method).dequantize()
    assert (whole.T - dense).norm() < (0.15 if method.endswith("4") else 0.03) * dense.norm()
    monkeypatch.setattr(on_load, "_VALUES_AT_ONCE", 5 * inputs)
    checkpoint = Checkpoint.open(str(tmp_path), quantize=method)
    for rows, columns in regions(*whole.shape):
        part = checkpoint.matrix("layer", *whole.shape, WeightSlice(rows, columns))
        assert part.dequantize().equal(part_of(whole, rows, columns))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_are_not_finite_are_refused(value, tmp_path):
    dense = DENSE.clone()
    dense[7, 100] = value
    with pytest.raises(UserError, match=r"layer\.weight in .* not finite"):
        quantized(tmp_path, dense, "eetq")


def test_a_format_that_must_be_stored_is_refused_for_a_dense_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"--quantize gptq contradicts .* while it loads with eetq"):
        quantized(tmp_path, DENSE, "gptq")


@torch.no_grad()
def round_projections(model, method, directory):
    """Replaces every projection's weights, and leaves routers, embeddings and the head."""
    directory.mkdir()
    for name, module in model.named_modules():
        matrices = []
        if name.endswith(".experts"):
            matrices = [*module.gate_up_proj, *module.down_proj]
        elif isinstance(module, Conv1D):
            matrices = [module.weight.T]
        elif isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            matrices = [module.weight]
        for matrix in matrices:
            matrix.copy_(quantized(directory, matrix, method).dequantize().T)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("case", "method"),
    [
        ("llama-tied-biased", "eetq"),
        ("gpt2", "bitsandbytes"),
        ("mixtral", "bitsandbytes-nf4"),
        ("phi3", "bitsandbytes-fp4"),
        ("llama3-rope", "fp8"),
    ],
)
def test_a_model_has_rounded_projections_at_any_number_of_shards(case, method, backend, tmp_path):
    directory, token_ids = tmp_path / "model", list(range(3, 30))
    twin = save_random_model(directory, case, hidden_size=80, num_hidden_layers=1)
    round_projections(twin, method, tmp_path / "matrix")
    expected = twin(torch.tensor([token_ids])).logits[0].detach()

    def run(group):
        own = create_backend(BackendOptions(backend, "float32", 1), group)
        return all_logits(load(directory, own, quantize=method), token_ids)

    for shards in (1, 2):
        torch.testing.assert_close(run_shards(shards, run)[0], expected, atol=2e-4, rtol=0)


def test_the_log_the_sizes_and_the_fingerprint_show_the_method(tmp_path):
    save_random_model(tmp_path, "llama", hidden_size=64, intermediate_size=128)
    with logged_from("INFO") as lines:
        checkpoint = Checkpoint.open(str(tmp_path), quantize="bitsandbytes-nf4")
    assert lines == ["The dense weights are quantized at load, as --quantize bitsandbytes-nf4 asks"]
    assert checkpoint.format_name == "bitsandbytes-nf4"
    assert weight_sizes(checkpoint).bits_per_weight == 4 + 32 / 64
    others = [Checkpoint.open(str(tmp_path), quantize=method) for method in (None, "eetq")]
    digests = {
        Fingerprints(each, [], False).of_loaded()["config"] for each in (checkpoint, *others)
    }
    assert len(digests) == 3
