"""The quantizer's forward pass, its folding of scales and its gradients, against transformers."""

import pytest
import torch

from random_models import CASES, SIZES, save_random_model
from text_generation_server.backends.reference_recurrent import delta_rule
from text_generation_server.backends.specs import DeltaSpec
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.formats.schemes import Grouping
from text_generation_server.layers import Attention, Mlp
from text_generation_server.quantize import awq, backward, fisher, token_weights
from text_generation_server.quantize.delta_rule import chunked_delta_rule
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.layerwise_generation import draw
from text_generation_server.quantize.sublayers import MoeSublayer, Sublayer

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


def scale(stage):
    """Returns whether each kind of scales was folded in. An MoE's norm takes none."""
    if isinstance(stage, Sublayer):
        return [bool(each.max() > 1.5 * each.min()) for each in scale_for_uneven_inputs(stage)]
    for expert in stage.experts if isinstance(stage, MoeSublayer) else ():
        awq.fold_output(expert, torch.randn(len(expert.output.weight)).exp(), SCALING)
    return None


def takes_output_scales(case, layer):
    if isinstance(layer, Mlp):
        return not case.startswith("gpt2")  # Nothing can store scales after its activation.
    # V is part of a fused matrix in GPT-NeoX, and is normed in Gemma 4.
    return isinstance(layer, Attention) and not case.startswith(("neox", "gemma4"))


def run(stages, x):
    for stage in stages:
        x = stage(x)
    return x


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_before_and_after_folding(tmp_path, case):
    theirs = save_random_model(tmp_path, case)
    token_ids = torch.randint(SIZES["vocab_size"], (2, 40))
    expected = theirs(token_ids).logits.detach()
    model = LayerwiseModel(Checkpoint.open(str(tmp_path)), 40, "cpu")
    bound, plain, folded = (model.embed(token_ids) for _ in range(3))
    for layer in range(model.layer_count):
        stages = model.stages(layer)
        bound, plain = model.run_block(layer, bound), [run(stages, x) for x in plain]
        for stage in stages:
            if scaled := scale(stage):
                assert scaled == [True, takes_output_scales(case, stage.layer)]
        folded = [run(stages, x) for x in folded]
    for windows in (bound, plain, folded):
        logits = model.head()(torch.cat([x.total for x in windows]))
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "changes", "modules"),
    [
        ("gemma4", {}, ["0.self_attn.k_proj", "1.self_attn.v_proj", "3.self_attn.q_proj"]),
        ("qwen35", {}, ["0.linear_attn.in_proj_qkv", "1.self_attn.q_proj"]),
        ("lfm2", {}, ["0.conv.in_proj"]),
        (
            "deepseek-v3",
            {"first_k_dense_replace": 3},
            ["0.self_attn.q_b_proj", "1.self_attn.kv_a_proj_with_mqa"],
        ),
        ("mixtral", {}, ["0.self_attn.o_proj"]),
    ],
)
def test_the_fisher_matrix_is_that_of_transformers_gradients(
    tmp_path, monkeypatch, case, changes, modules
):
    """Gemma 4's first two layers also get gradients from the layers that share their caches."""
    theirs = save_random_model(tmp_path, case, **changes)
    token_ids, outputs = torch.randint(SIZES["vocab_size"], (2, 40)), {}
    for name in (f"model.layers.{module}" for module in modules):
        module = theirs.get_submodule(name)
        module.register_forward_hook(lambda _, x, y, name=name: outputs.update({name: y}))
    at_logits = torch.randn(2, 40, SIZES["vocab_size"])
    gradients = torch.autograd.grad(theirs(token_ids).logits, list(outputs.values()), at_logits)

    windows = iter(at_logits)
    monkeypatch.setattr(backward, "logit_gradients", lambda *_: next(windows))
    monkeypatch.setattr(fisher, "_DAMPING", 0)
    monkeypatch.setattr(token_weights, "from_gradients", lambda x, _: torch.full((40,), 4.0))
    model = LayerwiseModel(Checkpoint.open(str(tmp_path)), 40, "cpu")
    by_layer = dict(backward.measure(model, token_ids, 0, tmp_path))
    for name, gradient in zip(outputs, gradients, strict=True):
        measured = by_layer[int(name.split(".")[2])]
        rows = gradient.flatten(0, 1) / 2
        diagonal, units = rows.square().mean(0), rows / rows.norm(dim=0)
        torch.testing.assert_close(measured[f"{name}.diagonal"], diagonal, atol=0, rtol=1e-3)
        correlations = measured[f"{name}.correlations"][0].float()
        torch.testing.assert_close(correlations, units.T @ units, atol=2e-3, rtol=0)


def test_the_chunked_delta_rule_and_its_gradients_match_the_recurrent_one():
    spec = DeltaSpec(key_heads=2, value_heads=4, key_size=16, value_size=24)
    weights = torch.tensor([0.001, 0.05, 2, 80]), torch.randn(4)
    state, x = torch.randn(2, spec.state_values), torch.randn(2, 150, spec.input_values)

    def results(rule):
        output, last_state = rule(spec, *weights, state, x.requires_grad_())
        return output, last_state, *torch.autograd.grad(output.square().sum(), x)

    expected = results(delta_rule)
    torch.testing.assert_close(results(chunked_delta_rule), expected, atol=1e-5, rtol=1e-4)


def test_a_gate_is_activated_as_a_tensor_of_its_own(tmp_path):
    save_random_model(tmp_path, "llama", hidden_act="gelu")
    _, mlp = LayerwiseModel(Checkpoint.open(str(tmp_path)), 40, "cpu").stages(0)
    x = torch.randn(1, 40, SIZES["hidden_size"])
    gate, up = (linear(x) for linear in mlp.inputs)
    assert mlp.mixed(x, None).equal(torch.nn.functional.gelu(gate) * up)


def test_tokens_are_drawn_in_proportion():
    shares = torch.tensor([0.1, 0.0, 0.6, 0.3])
    tokens = draw(shares.log().expand(10_000, -1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(tokens.bincount() / 10_000, shares, atol=0.02, rtol=0)
