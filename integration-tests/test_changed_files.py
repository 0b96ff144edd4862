"""A restarted shard goes on with open streams only if it has loaded what the first one did."""

import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from checkpoint_files import copy_fixture, edit_json
from harness import Launch

REQUEST = {"max_new_tokens": 20, "seed": 1, "temperature": 0.8}


@pytest.fixture
def model(tmp_path):
    return copy_fixture("qwen2-exl2", tmp_path)


def stream_across_a_restart(launch):
    """The events of a stream that is open when the shard is killed."""
    (shard,) = launch.shards()
    os.kill(shard, signal.SIGSTOP)
    body = {"inputs": "Once upon a time", "parameters": REQUEST}
    response = launch.client().post("/generate_stream", body, stream=True)
    os.kill(shard, signal.SIGKILL)
    lines = response.content.splitlines()
    return [json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data:")]


def test_identical_files_recover_and_changed_ones_end_the_server(model):
    with Launch(model) as launch:
        undisturbed = launch.client().generate("Once upon a time", **REQUEST)["generated_text"]

        old = model.rename(model.with_name("old"))
        shutil.copytree(old, model, copy_function=shutil.copyfile)
        assert stream_across_a_restart(launch)[-1]["generated_text"] == undisturbed

        # As a fine-tune would, this keeps every name, shape and type.
        tensors = load_file(old / "output.safetensors")
        tensors["model.layers.1.post_attention_layernorm.weight"][17] += 0.01
        save_file(tensors, model / "output.safetensors")
        edit_json(model / "tokenizer_config.json", chat_template="{{ messages }}")
        (event,) = stream_across_a_restart(launch)
        for message in (event["error"], launch.finish(1)):
            assert all(words in message for words in ("changed on disk", "weights", "tokenizer"))
            assert "config" not in message
