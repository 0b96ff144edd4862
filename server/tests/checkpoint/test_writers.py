"""What AutoRound and GPTQModel write, and that no key of any format's settings passes unnoticed."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoRoundConfig, AwqConfig, GPTQConfig

from checkpoint_files import FIXTURES, copy_fixture, edit_json, fixture_path, read_json
from clean_logits import assert_same_as_fixture, logprobs
from logged import logged_warnings
from text_generation_server.checkpoint import Checkpoint, Config
from text_generation_server.checkpoint.detection import declared_quantization
from text_generation_server.utils.errors import UserError

WRITERS = FIXTURES / "writers"
ROTATION = WRITERS / "gptqmodel" / "rotation"
AUTO_ROUND = WRITERS / "auto-round" / "default"
COMPRESSED = fixture_path("llama-w4a16")
LOADABLE = sorted({path.parent for path in FIXTURES.rglob("config.json")} - {ROTATION})
WITH_QUANTIZED_ACTIVATIONS = ("llama-mixed", "llama-nvfp4", "phi3-w8a8", "qwen3-moe-fp8")


def changed(source, path, value):
    """The settings of `source`, with `value` under a path of keys."""
    settings = inner = read_json(source / "config.json")["quantization_config"]
    for key in path[:-1]:
        inner = inner.setdefault(key, {})
    inner[path[-1]] = value
    return settings


def declared(settings, directory):
    return declared_quantization(directory, Config({"quantization_config": settings}), None)


@pytest.mark.parametrize("name", ["mixed", "asymmetric", "awq-packing", "as-awq", "as-gptq"])
def test_auto_round_gives_the_logits_of_its_own_reader(name):
    directory = WRITERS / "auto-round" / name
    expected = load_file(f"{directory}.expected.safetensors")
    found = logprobs(directory, expected["input_ids"].tolist())
    assert (found - expected["logits"].log_softmax(-1)).abs().max() < 0.002


@pytest.mark.parametrize(
    ("source", "key", "value", "format_name"),
    [
        (AUTO_ROUND, "quant_method", "gptq", "gptq"),
        (WRITERS / "gptqmodel" / "awq", "zero_point", True, "awq"),
    ],
)
def test_a_default_output_equals_its_plain_spelling(source, key, value, format_name, tmp_path):
    shutil.copy(source / "model.safetensors", tmp_path)
    config = shutil.copyfile(source / "config.json", tmp_path / "config.json")
    edit_json(config, quantization_config=changed(source, [key], value))
    assert logprobs(source).equal(logprobs(tmp_path))
    assert Checkpoint.open(str(source), quantize=format_name).format_name == format_name


@pytest.mark.parametrize("directory", LOADABLE, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_what_the_tools_write_opens_without_a_warning(directory):
    with logged_warnings() as warnings:
        Checkpoint.open(str(directory))
    if directory.name in WITH_QUANTIZED_ACTIVATIONS:
        assert warnings.pop().startswith("Activations and the KV cache are not quantized")
    assert warnings == []


@pytest.mark.parametrize("written", [GPTQConfig(4, dataset="c4"), AwqConfig(), AutoRoundConfig()])
def test_every_key_that_transformers_writes_is_known(written, tmp_path):
    settings = json.loads(written.to_json_string(use_diff=False))
    # Null would count as absent, and pass whatever its key.
    filled = {key: "set" for key, value in settings.items() if value is None and key != "meta"}
    assert declared(settings | filled, tmp_path).warnings == ()


@pytest.mark.parametrize("kept", ["config.json", "quantize_config.json"])
def test_rotation_is_refused_by_name_in_either_file(kept, tmp_path):
    directory = shutil.copytree(ROTATION, tmp_path / "model")
    plain = changed(ROTATION, ["rotation"], None)
    if kept == "config.json":
        (directory / "quantize_config.json").write_text(json.dumps(plain))
    else:
        edit_json(directory / "config.json", quantization_config=plain)
    with pytest.raises(
        UserError, match=rf'`rotation` in .*/{kept} is "hadamard".*without rotation'
    ):
        Checkpoint.open(str(directory))


@pytest.mark.parametrize(
    ("source", "path", "value"),
    [
        (AUTO_ROUND, ["rotation_config"], {"hadamard_type": "hadamard"}),
        (AUTO_ROUND, ["spinquant_config"], {"r1": True}),
        (AUTO_ROUND, ["act_bits"], 8),
        (AUTO_ROUND, ["data_type"], "mx_fp"),
        (AUTO_ROUND, ["super_bits"], 6),
        (AUTO_ROUND, ["static_kv_dtype"], "fp8"),
        (AUTO_ROUND, ["packing_format"], "auto_round:llm_compressor"),
        (AUTO_ROUND, ["extra_config", "lm_head", "rotation_config"], {"block_size": 32}),
        (AUTO_ROUND, ["extra_config", "lm_head", "act_bits"], 4),
        (AUTO_ROUND, ["extra_config", "lm_head", "data_type"], "nv_fp"),
        (AUTO_ROUND, ["extra_config", "lm_head", "bits"], 5),
        (fixture_path("gemma2-gptq"), ["activation"], "w4afp8"),
        (fixture_path("gemma2-gptq"), ["adapter"], {"name": "lora", "path": "eora"}),
        (fixture_path("gemma2-gptq"), ["method"], "qqq"),
        (fixture_path("gemma2-gptq"), ["meta", "pack_dtype"], "int16"),
        (fixture_path("gemma2-gptq"), ["dynamic", ".*mlp", "format"], "gptq_v2"),
        (fixture_path("qwen2-awq"), ["rotation"], "random"),
        (fixture_path("qwen2-awq"), ["backend"], "llm-awq"),
        (fixture_path("qwen2-awq"), ["checkpoint_format"], "gemv_fast"),
        (fixture_path("qwen2-awq"), ["dynamic", ".*mlp", "bits"], 8),
        (COMPRESSED, ["moe_sparsity_config"], {"method": "prune"}),
        (COMPRESSED, ["config_groups", "group_0", "weights", "dynamic"], True),
        (COMPRESSED, ["config_groups", "group_0", "weights", "scale_dtype"], "torch.uint8"),
    ],
)
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(source, path, value, tmp_path):
    with pytest.raises(UserError, match=f"^`{path[-1]}` in .*config.json is "):
        declared(changed(source, path, value), tmp_path)


@pytest.mark.parametrize(
    ("source", "parents"),
    [
        (fixture_path("qwen2-exl2"), []),
        (fixture_path("qwen2-awq"), []),
        (fixture_path("gemma2-gptq"), ["dynamic", ".*mlp"]),
        (AUTO_ROUND, ["extra_config", "lm_head"]),
        (COMPRESSED, []),
        (COMPRESSED, ["sparsity_config"]),
        (COMPRESSED, ["config_groups", "group_0"]),
        (COMPRESSED, ["config_groups", "group_0", "weights"]),
    ],
)
def test_an_unknown_key_is_warned_about_at_any_depth(source, parents, tmp_path):
    (warning,) = declared(changed(source, [*parents, "novel"], 1), tmp_path).warnings
    place = " of ".join(f"`{key}`" for key in reversed(["quantization_config", *parents]))
    assert warning.startswith(f"`novel` in {place} of config.json is unknown")


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("quantize_config.json", {"novel": 1}, "`novel` in"),
        ("quantization_config.json", {"novel": 1}, "`novel` in"),
        ("quantize_config.json", {"bits": 8}, "`bits` is 4 in"),
        ("quant_config.json", {"w_bit": 4}, "is for awq and not gptq"),
    ],
)
def test_a_second_settings_file_is_checked_too(file, settings, expected, tmp_path):
    directory = copy_fixture("gemma2-gptq", tmp_path)
    (directory / file).write_text(json.dumps(settings))
    with logged_warnings() as warnings:
        assert_same_as_fixture(directory, "gemma2-gptq")
    assert [expected in line and file in line for line in warnings] == [True]


def test_a_layout_that_only_the_second_file_states_is_followed(tmp_path):
    source = WRITERS / "auto-round" / "asymmetric"
    directory = shutil.copytree(source, tmp_path / "model")
    (directory / "quantization_config.json").unlink()
    plain = changed(source, ["quant_method"], "gptq")
    edit_json(directory / "config.json", quantization_config=plain)
    assert not logprobs(directory).equal(logprobs(source))
    (directory / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert logprobs(directory).equal(logprobs(source))
