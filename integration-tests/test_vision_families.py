"""Each family of vision models against transformers, on tiny random weights."""

import json

import gguf
import pytest

from gguf_files import write_gguf
from harness import Launch
from vision_models import CASES, greedy, noise, save_vision_model, user

FIRST, SECOND = noise(1, 96, 48), noise(2, 40, 56)
NEW_TOKENS = 6
TOLERANCE = 1e-3


def check(client, oracle, messages):
    """Returns the usage."""
    prompt, _, logprobs = greedy(*oracle, messages, NEW_TOKENS)
    body = {"messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
    assert [it["id"] for it in client.reply("/chat_tokenize", body)["tokenize_response"]] == prompt
    reply = client.reply("/v1/chat/completions", body | {"logprobs": True, "ignore_eos": True})
    actual = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert actual == pytest.approx(logprobs, abs=TOLERANCE)
    return reply["usage"]


def check_two_turns(client, oracle):
    messages = [user("Compare ", FIRST, " with", SECOND)]
    first = check(client, oracle, messages)
    messages += [{"role": "assistant", "content": "They differ."}, user(SECOND, "And this one?")]
    cached = check(client, oracle, messages)["prompt_tokens_details"]["cached_tokens"]
    assert cached > first["prompt_tokens"] / 2
    assert client.metric("shardline_images", outcome="encoded") == 2


@pytest.mark.parametrize(
    "case", [pytest.param(it, marks=[pytest.mark.exhaustive] * it.endswith("moe")) for it in CASES]
)
def test_two_turns_in_small_chunks_match_transformers(tmp_path, case):
    oracle = save_vision_model(tmp_path, case)
    flags = ["--dtype", "float32", "--max-batch-prefill-tokens", 24, "--speculate", 2]
    with Launch(tmp_path, *flags) as launch:
        check_two_turns(launch.client(), oracle)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("backend", "flags"), [("cpu", ["--num-shard", 2]), ("cuda", ["--max-total-tokens", 256])]
)
def test_mrope_and_deepstack_on_two_shards_and_on_cuda(tmp_path, backend, flags):
    oracle = save_vision_model(tmp_path, "qwen3-vl")
    dtype = ["--dtype", "float32"]
    with Launch(tmp_path, *dtype, *flags, backend=backend) as launch:
        if backend == "cpu":  # A photo gets about one token for each 8 x 8 of a million pixels.
            body = {"messages": [user(noise(3, 1600, 1600))]}
            tokens = launch.client().reply("/chat_tokenize", body)["tokenize_response"]
            assert len(tokens) == pytest.approx((1 << 20) / 64, rel=0.01)
        check(launch.client(), oracle, [user("Look: ", SECOND, " What is it?")])


def language_model_as_gguf(path, model, tokenizer):
    """The tensors get the names that the gguf package gives them."""
    text, vocabulary = model.config.text_config, json.loads(tokenizer.backend_tokenizer.to_str())
    sizes = {
        "block_count": text.num_hidden_layers,
        "context_length": text.max_position_embeddings,
        "embedding_length": text.hidden_size,
        "feed_forward_length": text.intermediate_size,
        "attention.head_count": text.num_attention_heads,
        "attention.head_count_kv": text.num_key_value_heads,
        "attention.key_length": text.head_dim,
        "attention.layer_norm_rms_epsilon": text.rms_norm_eps,
        "rope.freq_base": text.rope_parameters["rope_theta"],
        "rope.dimension_sections": [*text.rope_parameters["mrope_section"], 0],
        "n_deepstack_layers": 2,
    }
    ids, added = range(len(tokenizer)), tokenizer.added_tokens_decoder
    metadata = {f"qwen3vl.{key}": value for key, value in sizes.items()} | {
        "general.architecture": "qwen3vl",
        "tokenizer.chat_template": tokenizer.chat_template,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(ids),
        "tokenizer.ggml.token_type": [3 if it in added else 1 for it in ids],
        "tokenizer.ggml.merges": list(map(" ".join, vocabulary["model"]["merges"])),
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
    }
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.QWEN3VL, text.num_hidden_layers)
    weights = model.model.language_model.state_dict(prefix="model.")
    tensors = {
        names.get_name(name, [".weight"]): (weight.detach().numpy(), gguf.GGMLQuantizationType.F32)
        for name, weight in (weights | {"lm_head.weight": model.lm_head.weight}).items()
    }
    return write_gguf(path, metadata, tensors)


def test_a_gguf_file_takes_its_tower_from_the_source_repository(tmp_path):
    model, processor = oracle = save_vision_model(source := tmp_path / "source", "qwen3-vl")
    file = language_model_as_gguf(tmp_path / "model.gguf", model, processor.tokenizer)
    with Launch(file, "--dtype", "float32", "--vision-model", source) as launch:
        check(launch.client(), oracle, [user("Look:", SECOND, "What?")])
        assert not [line for line in launch.log if " WARN " in line]
