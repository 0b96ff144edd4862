"""What a GGUF file's metadata and tensors become, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from tokenizers import Tokenizer

from gguf_files import changed_copy, floats, gguf_path, read_model
from logged import logged_from
from text_generation_server import models
from text_generation_server.checkpoint import Checkpoint, tokenizer
from text_generation_server.checkpoint.fingerprint import Fingerprints
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.layers import rope_scaling
from text_generation_server.utils.errors import UserError
from tokenizer_files import byte_level, write_files


@pytest.fixture
def changed(tmp_path):
    return lambda name, *changes: str(changed_copy(name, tmp_path / "model.gguf", *changes))


def described(path):
    warnings = []
    return models.describe(Repository.open(path).config, warnings.append), warnings


def attentions(path):
    return [block.attention.body for block in described(path)[0].blocks]


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba' of .* is not supported"),
        ({"general.architecture": None}, "has no `general.architecture`"),
        ({"general.type": "adapter"}, "not a model.*--lora-adapters"),
        ({"prism.hadamard.version": 1}, "rotated weights"),
        ({"llama.block_count": None}, "`llama.block_count` is missing"),
        ({"llama.block_count": "2"}, "`llama.block_count` in .* must be a whole number"),
        ({"llama.attention.head_count_kv": [2, 4]}, r"head_count_kv` in .* is \[2, 4\]"),
        ({"llama.attention.head_count_kv": 4}, "attn_k.* not that of 32 outputs"),
        ({"llama.attention.causal": False}, "must be true to generate text"),
        ({"llama.attention.value_length": 4}, "value_length` in .* must be 8"),
        ({"llama.nextn_predict_layers": 1}, "layers for drafting"),
        ({"llama.rope.dimension_count": 4}, "whole heads are rotated"),
        ({"llama.rope.scaling.type": "ntk"}, "no other is supported"),
        ({"llama.rope.scaling.type": "yarn"}, "yarn with rope_freqs.weight"),
        ({"split.count": 2, "split.no": 0}, "is part 1 of 2, but is named as part 1 of 1"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused(changed, metadata, problem):
    with pytest.raises(UserError, match=problem):
        Repository.open(changed("llama", metadata))


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ({"blk.0.ffn_up_shexp.weight": floats(1)}, "ffn_up_shexp.weight, which a mixtral model"),
        ({"token_embd.weight": None}, "has no token_embd.weight"),
        ({"blk.0.ffn_up_exps.weight": floats([1], [2])}, "not that of a stack of 3 experts"),
        ({"blk.0.ffn_up_exps.scale": floats(1)}, r"has shape \[1\], not \[3\]"),
        ({"rope_freqs.weight": floats([1], [2])}, "not a short list of F32"),
        ({"rope_factors_long.weight": floats(1, 2, 3, 4)}, "with rope_factors_long.weight"),
    ],
)
def test_tensors_that_do_not_belong_are_refused_from_the_header(changed, tensors, problem):
    with pytest.raises(UserError, match=problem):
        Repository.open(changed("mixtral", {}, tensors))


def test_a_damaged_scale_names_the_stored_tensor(changed):
    blocks, kind = read_model("mixtral")[1]["blk.1.attn_output.weight"]
    blocks[3, :2] = np.array([np.inf], np.float16).view(np.uint8)
    checkpoint = Checkpoint.open(
        changed("mixtral", {}, {"blk.1.attn_output.weight": (blocks, kind)})
    )
    with pytest.raises(UserError, match=r"blk.1.attn_output.weight, read as .* cannot be decoded"):
        checkpoint.matrix("model.layers.1.self_attn.o_proj", 32, 32)


def test_only_keys_that_could_change_the_answers_are_warned_about(changed):
    harmless = {"llama.attention.clamp_kqv": 0.0, "llama.attention.head_count": [4, 4], "a.b": 1}
    path = changed("llama", harmless | {"llama.logit_scale": 0.5})
    assert described(path)[1] == [
        f"`llama.logit_scale` in {path} is 0.5, but is ignored in a llama model; "
        "if the model needs it, its answers will be wrong"
    ]


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_27b_gemmas_scale_their_queries_by_hidden_size_over_heads(changed, name, layers):
    assert attentions(changed(name, {f"{name}.block_count": layers}))[0].spec.scale == 8**-0.5


@pytest.mark.parametrize(
    ("metadata", "windows"),
    [
        ({"gemma3.attention.sliding_window_pattern": 3}, [9, 9, None] * 2),
        ({"gemma3.attention.sliding_window_pattern": [False, True] * 3}, [None, 9] * 3),
        ({"gemma3.attention.sliding_window": None}, [None] * 6),
    ],
)
def test_keys_say_which_layers_slide(changed, metadata, windows):
    assert [each.spec.window for each in attentions(changed("gemma3", metadata))] == windows


def test_older_files_get_the_defaults_of_llama_cpp(changed):
    gemma = attentions(changed("gemma3", {"gemma3.rope.freq_base_swa": None}))
    assert [(each.rope.theta, each.rope.rope_type) for each in gemma[4:]] == [
        (10_000, "default"),
        (500, "linear"),
    ]
    older = {"smollm3.attention.rope_pattern": None, "smollm3.block_count": 8}
    assert [not each.rope for each in attentions(changed("smollm3", older))] == [0, 0, 0, 1] * 2
    assert attentions(changed("phi3", {"phi3.attention.sliding_window": 0}))[0].spec.window is None


def test_linear_scaling_and_rope_freqs_both_divide_the_frequencies(changed):
    metadata = {"llama.rope.scale_linear": 2.0, "llama.rope.freq_base": 16.0}
    decoder, _ = described(changed("llama", metadata, {"rope_freqs.weight": floats(1, 2, 4, 8)}))
    inv_freq, mscale = rope_scaling.frequencies(decoder.positions, 128)
    assert (inv_freq.tolist(), mscale) == ([1 / 2, 1 / 8, 1 / 32, 1 / 128], 1)


def test_the_table_may_have_fewer_rows_than_there_are_tokens(changed):
    table, kind = read_model("gemma3")[1]["token_embd.weight"]
    decoder, _ = described(changed("gemma3", {}, {"token_embd.weight": (table[:470], kind)}))
    assert (decoder.embedding.count, decoder.is_tied) == (470, True)


@pytest.mark.parametrize(("name", "format_name"), [("llama", "dense"), ("mixtral", "gguf")])
def test_quantize_asserts_the_format(name, format_name):
    assert Checkpoint.open(str(gguf_path(name)), quantize="gguf").format_name == format_name
    with pytest.raises(UserError, match="--quantize gptq contradicts the checkpoint"):
        Repository.open(str(gguf_path(name)), quantize="gptq")


def test_a_damaged_translation_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    path = Repository.open(str(gguf_path("llama"))).directory / "tokenizer.json"
    content, written = path.read_bytes(), path.stat().st_mtime_ns
    Repository.open(str(gguf_path("llama")))
    assert path.stat().st_mtime_ns == written
    path.write_bytes(content[:100])
    assert Repository.open(str(gguf_path("llama"))).directory == path.parent
    assert path.read_bytes() == content


def test_a_refused_tokenizer_gives_way_to_the_source_models(changed, tmp_path):
    path = changed("gpt2", {"tokenizer.ggml.pre": "novel"})
    with pytest.raises(UserError, match=r"novel.* put its tokenizer.json and tokenizer_config"):
        Repository.open(path)

    source = byte_level()
    other = source | {"model": {"vocab": dict.fromkeys(source["model"]["vocab"], 0)}}
    write_files(tmp_path, {"tokenizer.json": other, "tokenizer_config.json": {}})
    with pytest.raises(UserError, match="gives other ids"):
        Repository.open(path)

    write_files(tmp_path, {"tokenizer.json": source})
    with logged_from("INFO") as lines:
        directory = Repository.open(path).directory
    assert any(f"Using the tokenizer in {tmp_path}" in line for line in lines)
    text, original = "You may copy 2004 times.", Tokenizer.from_str(json.dumps(source))
    assert tokenizer.load(directory).encode(text).ids == original.encode(text).ids
    assert tokenizer.settings.eos_token_ids(directory) == [0]


def test_a_file_that_is_replaced_during_the_load_is_noticed(changed):
    checkpoint = Checkpoint.open(changed("llama"))
    fingerprints = Fingerprints(checkpoint, [], with_tokenizer=True)
    assert not checkpoint.tensor("model.norm.weight", (32,)).equal(torch.ones(32))
    shutil.copyfile(gguf_path("llama"), changed("llama"))
    fingerprints.of_loaded()
    checkpoint.tensor("model.norm.weight", (32,))
    changed("llama", {}, {"output_norm.weight": floats(*[1] * 32)})
    with pytest.raises(UserError, match="changed on disk"):
        fingerprints.of_loaded()
