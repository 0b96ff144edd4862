"""RoPE settings, old and new, against what transformers makes of them, and the two flags."""

from copy import deepcopy

import pytest
from transformers import AutoConfig

from checkpoint_files import copy_fixture, edit_json, fixture_path
from text_generation_server.checkpoint import Checkpoint, Config, rope
from text_generation_server.models import describe
from text_generation_server.utils.errors import UserError

YARN = {"factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 16.0, "mscale": 0.7}
FACTORS = {"short_factor": [1, 1.5], "long_factor": [2, 8.5]}
PHI3 = {
    "model_type": "phi3",
    "hidden_size": 16,
    "num_attention_heads": 4,
    "partial_rotary_factor": 1.0,
    "rope_theta": 500.0,
    "original_max_position_embeddings": 32,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "rope_theta": 900.0,
    "rope_local_base_freq": 70.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def parameters(config, layer_type="full_attention"):
    """The settings of the model's RoPE. Gemma3's first layer has a sliding window."""
    decoder = describe(config)
    is_full = layer_type == "full_attention"
    return (decoder.positions if is_full else decoder.blocks[0].attention.body.rope).parameters


def both_forms(values):
    """What transformers reads in an old config, and that config as it was and as it is saved."""
    theirs = AutoConfig.for_model(**deepcopy(values))
    return theirs.rope_parameters, [Config(values), Config(theirs.to_dict())]


@pytest.mark.parametrize("name", ["llama-awq", "gpt-neox-gptq", "gpt-neox-awq", "qwen2-exl2"])
def test_the_fixtures_read_as_in_transformers(name, tmp_path):
    theirs = AutoConfig.from_pretrained(fixture_path(name))
    theirs.save_pretrained(tmp_path)
    for directory in (fixture_path(name), tmp_path):
        assert parameters(Config.read(directory / "config.json")).values == theirs.rope_parameters


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "llama", "rope_theta": 5.0, "rope_scaling": {"type": "linear", "factor": 2}},
        {"model_type": "qwen2", "rope_theta": 5.0, "rope_scaling": {"type": "yarn"} | YARN},
        *(
            PHI3 | {"rope_scaling": {"type": rope_type} | FACTORS}
            for rope_type in ("su", "yarn", "longrope")
        ),
        PHI3 | {"rope_scaling": {"type": "su", "original_max_position_embeddings": 8} | FACTORS},
    ],
)
def test_scalings_read_as_in_transformers(values):
    expected, configs = both_forms(values)
    assert [parameters(config).values for config in configs] == [expected, expected]


def test_lists_of_factors_are_floats():
    assert parameters(Config(PHI3 | {"rope_scaling": FACTORS})).numbers("long_factor") == [2.0, 8.5]


@pytest.mark.parametrize("layer_type", ["sliding_attention", "full_attention"])
def test_each_layer_type_has_its_own_settings(layer_type):
    expected, configs = both_forms(GEMMA3)
    assert [parameters(config, layer_type).values for config in configs] == [
        expected[layer_type]
    ] * 2
    expected, configs = both_forms({"model_type": "gemma3_text"})
    assert [parameters(config, layer_type).values for config in configs] == [
        expected[layer_type]
    ] * 2


@pytest.mark.parametrize(
    ("flags", "rope_type", "factor"),
    [
        (("dynamic", 2.5), "dynamic", 2.5),
        ((None, 3), "linear", 3),
        (("dynamic", None), "dynamic", 1),
    ],
)
def test_the_flags_replace_the_scaling_and_keep_the_rest(flags, rope_type, factor, tmp_path):
    directory = copy_fixture("gpt-neox-gptq", tmp_path)
    own = {"rotary_emb_base": 77, "rotary_pct": 0.5, "rope_scaling": {"type": "yarn"} | YARN}
    edit_json(directory / "config.json", **own)
    checkpoint = Checkpoint.open(str(directory), None, None, *flags)
    kept = {"rope_theta": 77, "partial_rotary_factor": 0.5}
    assert parameters(checkpoint.config).values == kept | {"rope_type": rope_type, "factor": factor}


@pytest.mark.parametrize(
    ("own", "rope_type", "length"),
    [
        (None, "linear", 768),
        (None, "dynamic", 256),
        ({"type": "linear", "factor": 2}, "linear", 384),
        ({"type": "yarn"} | YARN, "linear", 192),
    ],
)
def test_the_linear_flag_stretches_the_trained_length(own, rope_type, length):
    config = Config({"max_position_embeddings": 256, "rope_scaling": own})
    assert rope.override(config, rope_type, 3.0).integer("max_position_embeddings") == length


def test_the_flags_leave_sliding_layers_alone():
    expected, configs = both_forms(GEMMA3)
    for config in (rope.override(each, "dynamic", 2.0) for each in configs):
        assert parameters(config).values == {
            "rope_type": "dynamic",
            "factor": 2.0,
            "rope_theta": 900.0,
        }
        assert parameters(config, "sliding_attention").values == expected["sliding_attention"]


@pytest.mark.parametrize(
    ("rope_type", "factor", "message"),
    [
        ("yarn", 2, "--rope-scaling is yarn"),
        (None, 0, "--rope-factor is 0"),
        ("linear", float("nan"), "--rope-factor is nan"),
    ],
)
def test_unusable_flags_are_refused(rope_type, factor, message):
    with pytest.raises(UserError, match=message):
        rope.override(Config({}), rope_type, factor)
