"""A restart loads the commits that the launch began with, wherever their branches have moved."""

import json
import os
import shutil
import signal

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import save_file

from checkpoint_files import edit_tensors, fixture_path, read_json, read_tensors
from harness import Launch

MODEL, ADAPTER = "owner/model", "owner/adapter"
OLD, NEW = "1" * 40, "2" * 40


def repository(cache, name):
    return cache / f"models--{name.replace('/', '--')}"


def write_model(directory, sign):
    shutil.copytree(fixture_path("qwen2-exl2"), directory)
    norm = read_tensors(directory)["model.norm.weight"]
    edit_tensors(directory, {"model.norm.weight": sign * norm})


def write_adapter(directory, sign):
    directory.mkdir(parents=True)
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(settings))
    size = read_json(fixture_path("qwen2-exl2") / "config.json")["hidden_size"]
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {
        f"{module}.lora_A.weight": torch.ones(1, size),
        f"{module}.lora_B.weight": sign * torch.ones(size, 1),
    }
    save_file(factors, directory / "adapter_model.safetensors")


def move_branch(cache, name, branch, commit):
    ref = repository(cache, name) / "refs" / branch
    ref.parent.mkdir(exist_ok=True)
    ref.write_text(commit)


def answers(client):
    return [
        client.generate("Hello", max_new_tokens=8, adapter_id=adapter)["details"]["tokens"]
        for adapter in (None, ADAPTER)
    ]


def test_a_restart_ignores_branches_that_have_moved(tmp_path):
    branches = {MODEL: "main", ADAPTER: "v1"}
    for commit, sign in ((OLD, 1), (NEW, -1)):
        write_model(repository(tmp_path, MODEL) / "snapshots" / commit, sign)
        write_adapter(repository(tmp_path, ADAPTER) / "snapshots" / commit, sign)
    for name, branch in branches.items():
        move_branch(tmp_path, name, branch, OLD)

    # The commits must reach the launcher whatever the log shows.
    flags = ["--lora-adapters", f"{ADAPTER}@v1", "--log-level", "error"]
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with Launch(MODEL, *flags, env=env) as launch:
        client = launch.client()
        before = answers(client)
        assert before[0] != before[1], "the adapter has no effect"

        for name, branch in branches.items():
            move_branch(tmp_path, name, branch, NEW)
        assert NEW in try_to_load_from_cache(MODEL, "config.json", tmp_path)
        os.kill(*launch.shards(), signal.SIGKILL)
        launch.wait_for("Shard 0 was killed")

        assert answers(client) == before
        assert client.get("/info").json()["model_sha"] == OLD
