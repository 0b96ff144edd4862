"""The forms that GGUF files of DeepSeek-V3, GLM-4 MoE and gpt-oss have had, and what is refused."""

import gguf
import numpy as np
import pytest
import torch

from gguf_files import changed_copy, expected_values, floats, gguf_path, read_model
from passes import all_logits, load
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.utils.errors import UserError


def assert_gives_the_logits_of(name, path):
    expected = expected_values(name)
    logits = all_logits(load(path, ReferenceBackend()), expected["input_ids"].tolist())
    torch.testing.assert_close(logits[-4:], expected["logits"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("keeps_halves", [False, True])
def test_kv_b_may_be_whole_as_in_older_files(tmp_path, keeps_halves):
    """Those give the source's sizes of the heads, and have no `_mla` keys."""
    stored, tensors = read_model("deepseek-v3")[1], {}
    for layer in range(2):
        names = [f"blk.{layer}.attn_{half}_b.weight" for half in "kv"]
        keys, values = (gguf.dequantize(*stored[name]) for name in names)
        whole = np.concatenate([keys.transpose(0, 2, 1), values], axis=1)
        tensors[f"blk.{layer}.attn_kv_b.weight"] = floats(*whole.reshape(-1, whole.shape[-1]))
        tensors |= {} if keeps_halves else dict.fromkeys(names)
    sizes = {"key_length": 40, "value_length": 16, "head_count_kv": 4}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    metadata = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    path = changed_copy("deepseek-v3", tmp_path / "model.gguf", metadata, tensors)
    assert_gives_the_logits_of("deepseek-v3", path)


def test_an_older_gpt_oss_does_not_say_that_yarn_is_untruncated(tmp_path):
    key = "gpt-oss.rope.scaling.yarn_truncate"
    assert read_model("gpt-oss")[0][key] is False
    assert_gives_the_logits_of("gpt-oss", changed_copy("gpt-oss", tmp_path / "a.gguf", {key: None}))


@pytest.mark.parametrize("name", ["glm4-moe", "glm4-moe-lite"])
def test_the_block_for_multi_token_prediction_is_no_layer_of_the_model(name):
    assert "blk.2.nextn.eh_proj.weight" in read_model(name)[1]
    repository = Repository.open(str(gguf_path(name)))
    assert repository.config.size("num_hidden_layers") == 2
    assert "model.layers.2.eh_proj.gguf_blocks" in repository.tensors
    assert not [tensor for tensor in repository.tensors if ".layers.2.embed_tokens" in tensor]


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "problem"),
    [
        ("deepseek-v3", {"deepseek2.expert_gating_func": 1}, {}, "DeepSeek-V2 is not supported"),
        ("deepseek-v3", {}, {"blk.1.exp_probs_b.bias": None}, "DeepSeek-V2 is not supported"),
        ("deepseek-v3", {"deepseek2.attention.temperature_scale": 0.5}, {}, "temperature_scale"),
        ("deepseek-v3", {"deepseek2.rope.dimension_count": 40}, {}, "at most 39"),
        ("glm4-moe", {"glm4moe.nextn_predict_layers": 3}, {}, "fewer than the 3 blocks"),
        ("glm4-moe", {"glm4moe.nextn_predict_layers": 0}, {}, "nextn.*does not use"),
        ("gpt-oss", {}, {"blk.0.ffn_up_exps.bias": floats(1, 2, 3)}, "biases of 3 experts"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, name, metadata, tensors, problem):
    with pytest.raises(UserError, match=problem):
        Repository.open(str(changed_copy(name, tmp_path / "model.gguf", metadata, tensors)))
