"""Every family and option against transformers, on tiny random models run past their windows."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoint_files import edit_json
from passes import all_logits, load
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.errors import UserError

SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 75,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
SLIDING_FIRST = ["sliding_attention", "sliding_attention", "full_attention"]
CASES = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 80},
    ),
    "llama3-rope": ("llama", {**GROUPED, "rope_parameters": LLAMA3}),
    "linear-rope": ("llama", {"rope_parameters": LINEAR}),
    "mistral-window": ("mistral", {**GROUPED, "sliding_window": 9}),
    "mistral-no-window": ("mistral", {**GROUPED, "sliding_window": None}),
    "qwen2-window-off": ("qwen2", {**GROUPED, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2-window-on": (
        "qwen2",
        {**GROUPED, "sliding_window": 9, "max_window_layers": 1, "use_sliding_window": True},
    ),
    "gemma2": ("gemma2", {**GROUPED, "sliding_window": 9, "attn_logit_softcapping": 0.5}),
    "gemma2-listed-layers-no-caps": (
        "gemma2",
        {
            **GROUPED,
            "sliding_window": 9,
            "layer_types": SLIDING_FIRST,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
        },
    ),
    "neox-parallel": ("gpt_neox", {"hidden_size": 64}),
    "neox-sequential": (
        "gpt_neox",
        {"hidden_size": 64, "use_parallel_residual": False, "hidden_act": "gelu_fast"},
    ),
}


def save_random_model(directory, case, dtype=torch.float32):
    model_type, options = CASES[case]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.2 * torch.randn_like(parameter)).to(dtype))
    stored = AutoModelForCausalLM.from_config(config, dtype=dtype)
    stored.load_state_dict(model.state_dict())
    stored.save_pretrained(directory)
    return model


def assert_matches(model, directory, backend):
    token_ids = torch.randint(SIZES["vocab_size"], (70,))
    with torch.no_grad():
        expected = model(token_ids[None]).logits[0]
    ours = load(directory, create_backend(BackendOptions(backend, "float32")))
    logits = all_logits(ours, token_ids.tolist(), chunk=23)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case, backend):
    assert_matches(save_random_model(tmp_path, case), tmp_path, backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dense_weights_in_16_bits(tmp_path, dtype):
    assert_matches(save_random_model(tmp_path, "llama", dtype), tmp_path, "cpu")


@pytest.mark.parametrize("case", ["qwen2-window-on", "gemma2"])
def test_windows_without_listed_layer_types(tmp_path, case):
    model = save_random_model(tmp_path, case)
    edit_json(tmp_path / "config.json", layer_types=None)
    assert_matches(model, tmp_path, "cpu")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "bloom"}, "'bloom' is not supported"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, '`rope_type`.*"yarn"'),
        ({"hidden_act": "mish"}, '`hidden_act`.*"mish"'),
        ({"num_key_value_heads": 3}, "`num_key_value_heads`.*divisor"),
        ({"num_attention_heads": 0}, "`num_attention_heads`.*positive"),
        ({"intermediate_size": 64}, "model.layers.0.mlp.gate_proj.weight"),
        ({"num_hidden_layers": 4}, "model.layers.3.input_layernorm.weight"),
        ({"num_hidden_layers": 2}, "does not use model.layers.2"),
        ({"vocab_size": 7}, "embed_tokens"),
    ],
)
def test_a_config_that_cannot_be_served_names_its_fault(tmp_path, changes, named):
    save_random_model(tmp_path, "llama")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        load(tmp_path, create_backend(BackendOptions("cpu")))
