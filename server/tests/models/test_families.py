"""Every family and option against transformers, on tiny random models run past their windows."""

import pytest
import torch

from checkpoint_files import edit_json
from passes import all_logits, load
from random_models import CASES, SIZES, save_random_model
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.errors import UserError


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
