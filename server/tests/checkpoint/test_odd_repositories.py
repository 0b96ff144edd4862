"""Repositories as editors, converters and file systems leave them give the clean one's answers."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from checkpoint_files import (
    copy_fixture,
    edit_json,
    edit_tensors,
    fixture_path,
    read_json,
    read_tensors,
)
from clean_logits import assert_same_as_fixture, logprobs
from text_generation_server.utils.errors import UserError

NAME = "llama-awq"


@pytest.fixture
def directory(tmp_path):
    return copy_fixture(NAME, tmp_path)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_settings_as_windows_saves_them(directory, encoding, newline):
    for path in directory.glob("*.json"):
        path.write_text(json.dumps(read_json(path), indent=2), encoding, newline=newline)
    assert_same_as_fixture(directory, NAME)


@pytest.mark.parametrize("as_null", [False, True])
@pytest.mark.parametrize("name", ["llama-exl2", "qwen2-gptq", "gemma2-awq", "gpt-neox-gptq"])
def test_keys_that_have_their_default_value_may_be_absent_or_null(name, as_null, tmp_path):
    path = copy_fixture(name, tmp_path) / "config.json"
    config = read_json(path)
    defaults = AutoConfig.for_model(config["model_type"]).to_dict()
    defaulted = {key for key in config.keys() & defaults.keys() if config[key] == defaults[key]}
    defaulted -= {"model_type"}
    assert len(defaulted) > 3
    kept = {key: value for key, value in config.items() if key not in defaulted}
    # For these, null means that there is none.
    nulls = {key: None for key in defaulted if not key.endswith(("softcapping", "_window"))}
    path.write_text(json.dumps(kept | (nulls if as_null else {})))
    assert_same_as_fixture(path.parent, name)


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_infinity_is_no_limit_where_there_may_be_none(infinity, tmp_path):
    directory = copy_fixture("gemma2-gptq", tmp_path)
    limits = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    edit_json(directory / "config.json", **dict.fromkeys(limits))
    expected = logprobs(directory)
    edit_json(directory / "config.json", **dict.fromkeys(limits, infinity), unknown=[0, infinity])
    assert logprobs(directory).equal(expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rms_norm_eps", math.inf),
        ("rms_norm_eps", 10**400),
        ("rms_norm_eps", "1e-5"),
        ("hidden_size", math.inf),
        ("num_hidden_layers", -1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_number_that_cannot_be_meant_is_named(directory, key, value):
    edit_json(directory / "config.json", **{key: value})
    with pytest.raises(UserError, match=rf"`{key}` in .*config\.json is"):
        logprobs(directory)


@pytest.mark.parametrize(
    "spelling", ["{home}/{name}", "{home}/{name}/", "~/{name}", "{name}", "./{name}/", "~/link"]
)
def test_paths(directory, spelling, tmp_path, monkeypatch):
    name = "modèles de Zoë [4 bit]"
    (tmp_path / "link").symlink_to(directory.rename(tmp_path / name))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert_same_as_fixture(spelling.format(home=tmp_path, name=name), NAME)


def test_files_may_be_links_but_a_broken_one_is_named(directory, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in directory.iterdir():
        (snapshot / path.name).symlink_to(f"../{NAME}/{path.name}")
    (snapshot / "notes.txt").symlink_to("nowhere")
    assert_same_as_fixture(snapshot, NAME)
    (directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model\.safetensors is a link to \.\./.*is not there"):
        logprobs(snapshot)


def test_a_settings_file_that_is_an_lfs_pointer_is_named(directory):
    (directory / "config.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match=r"config\.json is a Git LFS pointer"):
        logprobs(directory)


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_an_index_cannot_point_outside_its_folder(directory, index, tmp_path):
    tensors = read_tensors(directory)
    outside = tmp_path / "outside.safetensors"
    save_file({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, outside)
    targets = ["../outside.safetensors", str(outside)]
    weight_map = {name: targets[number % 2] for number, name in enumerate(tensors)}
    (directory / index).write_text(json.dumps({"weight_map": weight_map}))
    assert_same_as_fixture(directory, NAME)
    (directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has no weights"):
        logprobs(directory)


def test_a_repositorys_code_is_not_run(directory, tmp_path):
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(directory / "config.json", auto_map=classes)
    assert_same_as_fixture(directory, NAME)
    assert not (tmp_path / "ran").exists()


def test_exl2_by_an_old_converter_with_its_working_directory(tmp_path):
    directory = copy_fixture("qwen2-exl2", tmp_path)
    edit_json(directory / "config.json", quantization_config=None, torch_dtype="bfloat16")
    module = "model.layers.0.mlp.up_proj"
    order = read_tensors(directory)[f"{module}.q_invperm"].argsort()
    edit_tensors(
        directory, {f"{module}.q_perm": order, f"{module}.q_group_map": order, "notes": order}
    )
    (directory / "out_tensor").mkdir()
    stems = ["cal_data", "hidden_states", "input_states", "output_states", "out_tensor/lm_head"]
    for stem in [*stems, "._model", "adapter_model"]:
        shutil.copy(directory / "model.safetensors", directory / f"{stem}.safetensors")
    for name in ("job_new.json", "measurement.json"):
        (directory / name).write_text("{}")
    assert_same_as_fixture(directory, "qwen2-exl2")


@pytest.mark.parametrize("name", ["qwen2-exl2", "qwen2-gptq"])
def test_layers_that_the_config_leaves_out_are_no_mere_extras(name, tmp_path):
    directory = copy_fixture(name, tmp_path)
    edit_json(directory / "config.json", num_hidden_layers=1)
    with pytest.raises(UserError, match=r"does not use model\.layers\.1\..* more, found in"):
        logprobs(directory)


def test_the_tensors_of_one_matrix_may_lie_in_different_files(tmp_path):
    shutil.copy(fixture_path("qwen2-exl2") / "config.json", tmp_path)
    tensors = sorted(read_tensors(fixture_path("qwen2-exl2")).items())
    for index in range(5):
        save_file(
            dict(tensors[index::5]), tmp_path / f"output-0000{index + 1}-of-00005.safetensors"
        )
    assert_same_as_fixture(tmp_path, "qwen2-exl2")


def test_a_norm_that_is_not_finite_is_named(directory):
    weight = read_tensors(directory)["model.norm.weight"]
    edit_tensors(directory, {"model.norm.weight": weight.index_fill(0, torch.tensor(3), math.nan)})
    with pytest.raises(UserError, match=r"model\.norm\.weight in .*safetensors .* not finite"):
        logprobs(directory)
