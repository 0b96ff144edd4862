"""The quantizer's forward pass, its folding of scales and its sampling, against transformers."""

import pytest
import torch

from random_models import CASES, SIZES, save_random_model
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.formats.schemes import Grouping
from text_generation_server.quantize import awq, generation
from text_generation_server.quantize.generation import draw, generate
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.sublayers import MoeSublayer, Stream

SCALING = awq.ScalingOptions(Grouping(16), reorders_inputs=False, stores_act_scales=True)


def scale_for_uneven_inputs(sublayer):
    """Returns the scales of both kinds."""
    first, last = (
        torch.randn(len(x.weight)).mul(3).exp() for x in (sublayer.inputs[0], sublayer.output)
    )
    inputs = awq.search_inputs(sublayer, first.diag(), 0.01, SCALING)
    output = awq.search_output(sublayer, last, 0.01, SCALING)
    awq.fold_output(sublayer, output.scales, SCALING)
    return awq.fold_inputs(sublayer, inputs.scales, torch.bfloat16), output.scales


def scaled_sublayers(attention, mlp):
    """The experts of an MoE take scales only before their last matrix."""
    if not isinstance(mlp, MoeSublayer):
        return [attention, mlp]
    for expert in mlp.experts:
        awq.fold_output(expert, torch.randn(len(expert.output.weight)).exp(), SCALING)
    return [attention]


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_before_and_after_folding(tmp_path, case):
    theirs = save_random_model(tmp_path, case)
    token_ids = torch.randint(SIZES["vocab_size"], (2, 40))
    expected = theirs(token_ids).logits.detach()
    model = LayerwiseModel(Checkpoint.open(str(tmp_path)), 40, "cpu")
    bound = plain = folded = model.embed(token_ids)
    for layer in range(model.layer_count):
        attention, mlp = model.sublayers(layer)
        bound, plain = model.run_block(layer, bound), mlp(attention(Stream(plain, plain))).total
        scales = [
            each
            for sublayer in scaled_sublayers(attention, mlp)
            for each in scale_for_uneven_inputs(sublayer)
        ]
        if case.startswith("neox"):
            assert (scales.pop(1) == 1).all()  # V is part of a fused matrix.
        if case.startswith("gpt2"):
            assert (scales.pop() == 1).all()  # Nothing can store scales after its activation.
        assert all(each.max() > 1.5 * each.min() for each in scales)
        folded = mlp(attention(Stream(folded, folded))).total
    for x in (bound, plain, folded):
        torch.testing.assert_close(model.head()(x), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "decoder_bytes"), [("gemma2", 0), ("llama3-rope", 2**60), ("neox-parallel", 0)]
)
def test_generated_text_follows_the_models_distribution(tmp_path, case, decoder_bytes):
    theirs = save_random_model(tmp_path, case)
    model = LayerwiseModel(Checkpoint.open(str(tmp_path)), 16, "cpu")
    token_ids = generate(model, [1], torch.tensor([5, 6, 7]), 3, decoder_bytes)
    assert token_ids[:, :2].tolist() == [[1, 5], [1, 6], [1, 7]]
    logits, generator = theirs(token_ids).logits.detach(), torch.Generator().manual_seed(3)
    for position in range(2, 16):
        assert draw(logits[:, position - 1], generator).equal(token_ids[:, position])


@pytest.mark.parametrize("case", ["neox-parallel", "mixtral"])
def test_text_is_generated_with_the_arithmetic_of_calibration(tmp_path, case, monkeypatch):
    """These add their terms in another order when served, which would change some draws."""
    save_random_model(tmp_path, case)
    checkpoint, seen = Checkpoint.open(str(tmp_path)), []
    monkeypatch.setattr(generation, "draw", lambda x, rng: seen.append(x) or draw(x, rng))
    token_ids = generate(LayerwiseModel(checkpoint, 3, "cpu"), [1], torch.tensor([5, 6]), 0, 0)
    model = LayerwiseModel(checkpoint, 2, "cpu")
    x = model.embed(token_ids[:, :2])
    for attention, mlp in map(model.sublayers, range(model.layer_count)):
        x = mlp(attention(Stream(x, x))).total
    assert seen[0].equal(model.head()(x[:, -1]))


def test_a_gate_is_activated_as_a_tensor_of_its_own(tmp_path):
    save_random_model(tmp_path, "llama", hidden_act="gelu")
    _, mlp = LayerwiseModel(Checkpoint.open(str(tmp_path)), 40, "cpu").sublayers(0)
    x = torch.randn(1, 40, SIZES["hidden_size"])
    gate, up = (linear(x) for linear in mlp.inputs)
    assert mlp.mixed(x).equal(torch.nn.functional.gelu(gate) * up)


def test_tokens_are_drawn_in_proportion():
    shares = torch.tensor([0.1, 0.0, 0.6, 0.3])
    tokens = draw(shares.log().expand(10_000, -1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(tokens.bincount() / 10_000, shares, atol=0.02, rtol=0)
