"""Repositories that still hold an older set of weights beside the one that their index lists."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_files import copy_fixture, edit_json, read_json, read_tensors
from clean_logits import assert_same_as_fixture, logprobs
from logged import logged_warnings
from stand_in_hub import MODEL, files_of, serving_hub
from text_generation_server.inspection.inspect import inspect_checkpoint
from text_generation_server.utils.errors import UserError

NAME = "qwen2-gptq"
INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00002.safetensors"
OLDER = [
    [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)],
    ["model-00004-of-00004.safetensors"],
    ["model.safetensors"],
]


def with_older_weights(parent, names):
    directory = copy_fixture(NAME, parent)
    tensors = [(name, torch.zeros_like(it)) for name, it in read_tensors(directory).items()]
    for number, name in enumerate(names):
        save_file(dict(tensors[number :: len(names)]), directory / name)
    return directory


@pytest.mark.parametrize("older", OLDER)
def test_older_weights_are_left_out_by_name(older, tmp_path):
    with logged_warnings() as warnings:
        assert_same_as_fixture(with_older_weights(tmp_path, older), NAME)
    assert [line.startswith(f"Ignoring {', '.join(older)}, which") for line in warnings] == [True]


@pytest.mark.parametrize("older", OLDER)
def test_older_weights_are_not_downloaded(older, tmp_path, monkeypatch):
    with serving_hub(tmp_path / "home", monkeypatch) as hub:
        hub.branches["main"] = files_of(with_older_weights(tmp_path, older))
        assert inspect_checkpoint(MODEL).problems == []
        assert_same_as_fixture(MODEL, NAME)
        assert not set(older) & set(hub.sent)
        hub.requests.clear()
        assert_same_as_fixture(MODEL, NAME)
        assert hub.requests == []


def test_older_weights_in_the_cache_do_not_stand_in_for_the_current_ones(tmp_path, monkeypatch):
    directory = with_older_weights(tmp_path, OLDER[0])
    with serving_hub(tmp_path / "home", monkeypatch) as hub:
        hub.branches["main"] = files_of(directory)
        inspect_checkpoint(MODEL)
        snapshot = next((tmp_path / "home").rglob(INDEX)).parent
        for name in OLDER[0]:
            shutil.copy(directory / name, snapshot)
        assert_same_as_fixture(MODEL, NAME)


def test_older_pickles_are_left_out_too(tmp_path):
    directory = copy_fixture(NAME, tmp_path)
    tensors, current = read_tensors(directory), "pytorch_model-00001-of-00001.bin"
    for path in directory.glob("model*"):
        path.unlink()
    torch.save(tensors, directory / current)
    torch.save({"model.norm.weight": torch.ones(1)}, directory / "pytorch_model-00003-of-00003.bin")
    index = {"weight_map": dict.fromkeys(tensors, current)}
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_same_as_fixture(directory, NAME)


def point_outside(index):
    weight_map = read_json(index)["weight_map"]
    edit_json(index, weight_map={name: f"../{NAME}/{file}" for name, file in weight_map.items()})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index: index.unlink(), "is in both"),
        (lambda index: index.write_text("{"), "is in both"),
        (lambda index: edit_json(index, weight_map={}), "is in both"),
        (lambda index: edit_json(index, weight_map={"lm_head.weight": [SECOND]}), "is in both"),
        (point_outside, "is in both"),
        (lambda index: index.with_name(SECOND).unlink(), f"lacks {SECOND}"),
    ],
)
def test_without_a_sound_index_no_set_is_guessed(damage, message, tmp_path):
    directory = with_older_weights(tmp_path, OLDER[0])
    damage(directory / INDEX)
    with pytest.raises(UserError, match=message):
        logprobs(directory)
