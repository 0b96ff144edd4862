"""Adapters as PEFT saves them: the same change to each matrix, or a refusal."""

import pytest
import torch
from loguru import logger
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from checkpoint_files import edit_json
from random_adapters import save_random_adapter
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.checkpoint.lora.sources import parse
from text_generation_server.utils.errors import UserError

QUERY = "model.layers.0.self_attn.q_proj"
QUERY_A, QUERY_B = (f"base_model.model.{QUERY}.lora_{side}.weight" for side in "AB")
PATTERNS = {
    "rank_pattern": {"layers.1.mlp.up_proj": 2, "up_proj": 6, "proj": 5},
    "alpha_pattern": {r"^model\.layers\.0\..*": 3, "[kv]_proj": 0.5},
}


@pytest.fixture(scope="module")
def base():
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, **heads))


@pytest.fixture
def directory(base, tmp_path):
    save_random_adapter(base, tmp_path, target_modules=["q_proj"])
    return tmp_path


def opened(directory):
    return Adapter.open("poet", str(directory))


def rewrite(directory, change):
    path = directory / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


@pytest.mark.filterwarnings("ignore:.*did not match")  # "proj" is no whole part of a name.
@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 32},
        {"use_rslora": True},
        PATTERNS,
        {"use_rslora": True, **PATTERNS},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
        {"safe_serialization": False},
    ],
)
def test_each_matrix_changes_as_in_peft(base, tmp_path, settings):
    model = save_random_adapter(base, tmp_path, **settings).get_base_model()
    adapter = opened(tmp_path)
    for name, module in base.named_modules():
        if isinstance(module, torch.nn.Linear):
            layer = model.get_submodule(name)
            found = adapter.factors(name, module.in_features, module.out_features)
            assert (found is not None) == isinstance(layer, LoraLayer)
            if found:
                torch.testing.assert_close(found[0] @ found[1], layer.get_delta_weight("default").T)
    adapter.check_all_read()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        (".weight", ".default.weight"),
        ("model.layers", "model.language_model.layers"),
        ("model.layers", "language_model.model.layers"),
    ],
)
def test_other_spellings_of_a_tensor_name(directory, old, new):
    expected = opened(directory).factors(QUERY, 16, 16)
    rewrite(directory, lambda found: {name.replace(old, new): found[name] for name in found})
    assert all(map(torch.equal, opened(directory).factors(QUERY, 16, 16), expected))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "trained biases"),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, "trained biases"),
        ({"target_modules": ["embed_tokens"]}, "embeddings"),
        ({"target_modules": ["q_proj", "lm_head"]}, "output head"),
        ({"trainable_token_indices": [3]}, "token embeddings"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "repeated layers"),
        ({"init_lora_weights": "pissa"}, "altered base"),
        ({"init_lora_weights": "olora"}, "altered base"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused(base, tmp_path, settings, cause):
    save_random_adapter(base, tmp_path, **settings)
    with pytest.raises(UserError, match=f"{cause}.*merge_and_unload") as refusal:
        opened(tmp_path)
    assert str(tmp_path) in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3.*only LORA"),
        ({"r": 8}, r"has shape \[4, 16\], not \[8, any\]"),
        ({"r": 0}, "`r`.*positive"),
        ({"lora_alpha": float("inf")}, "`lora_alpha`.*finite"),
        ({"rank_pattern": {"q_proj(": 4}}, "`rank_pattern`.*regular expressions"),
        ({"alpha_pattern": {"q_proj": "big"}}, "`q_proj` in `alpha_pattern`.*number"),
    ],
)
def test_bad_settings_are_named(directory, changes, cause):
    edit_json(directory / "adapter_config.json", **changes)
    with pytest.raises(UserError, match=cause):
        opened(directory)


def test_only_a_setting_that_is_unknown_and_set_gets_a_warning(directory):
    edit_json(directory / "adapter_config.json", use_novelty=True, use_another=False)
    lines = []
    sink = logger.add(lines.append, level="WARNING")
    opened(directory)
    logger.remove(sink)
    assert len(lines) == 1 and "`use_novelty`" in lines[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda found: {QUERY_A: found[QUERY_A]}, "no lora_B"),
        (lambda found: found | {f"{QUERY}.lora_A.weight": found[QUERY_A]}, "second name"),
        (lambda found: found | {"model.norm.weight": torch.ones(16)}, "more than.*model.norm"),
        (lambda found: found | {QUERY_B: found[QUERY_B] / 0}, "lora_B.*not finite"),
        (lambda found: found | {QUERY_B: found[QUERY_B][:8]}, "16 values to 8.*16 to 16"),
        (lambda found: found | {"mlp.experts.lora_A.weight": torch.ones(4, 4)}, "experts.*merge"),
        (lambda found: {}, "no weights"),
        (lambda found: found, r"poet does not fit.*layers\.1\.self_attn\.q_proj"),
    ],
)
def test_tensors_that_would_not_all_be_applied_are_refused(directory, change, cause):
    rewrite(directory, change)
    with pytest.raises(UserError, match=cause):
        adapter = opened(directory)
        adapter.factors(QUERY, 16, 16)
        adapter.check_all_read()


def test_the_list_has_tgi_s_syntax(tmp_path):
    (local := tmp_path / "run@3=best").mkdir()
    assert parse(f"a/b, c/d@refs/pr/1,e=/data/e,f = a/b@v2,g={local},", "base") == [
        ("a/b", "a/b", None),
        ("c/d", "c/d", "refs/pr/1"),
        ("e", "/data/e", None),
        ("f", "a/b", "v2"),
        ("g", str(local), None),
    ]
    assert parse("", "base") == parse(None, "base") == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a/b@v1,a/b@v2", "another adapter; write NAME=a/b@v2"),
        ("tgi=/data/a", "the base model; write NAME=/data/a"),
        ("base=/data/a", "the base model"),
        *((text, "write ID, ID@REVISION or NAME=PATH") for text in ("=a", "a=", "a@", "@v1")),
    ],
)
def test_a_bad_list_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        parse(text, "base")
