"""Each form of tokenizer, converted in this process and compared with transformers."""

import json
import re
from codecs import BOM_UTF8

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from checkpoint_files import fixture_path
from text_generation_server.checkpoint.tokenizer import read_sources
from text_generation_server.checkpoint.tokenizer.conversion import convert
from text_generation_server.utils.errors import UserError
from tokenizer_files import (
    TEXTS,
    byte_level,
    sentencepiece_model,
    vocabulary_and_merges,
    write_files,
)

SETTINGS = "tokenizer_config.json"
FAST = {"tokenizer.json": byte_level()}
SENTENCEPIECE = {"tokenizer.model": sentencepiece_model()}
PAIR = vocabulary_and_merges()
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
OWN_CODE = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}


def token(content, **flags):
    plain = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], False)
    return {"content": content} | plain | flags


ADDED = {
    "added_tokens_decoder": {
        "480": token("<tool>", special=False, normalized=True),
        "481": token("<|end|>", special=True, lstrip=True, rstrip=True),
    }
}
LEFT_ON = {
    "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    "padding": {
        "strategy": {"Fixed": 99},
        "direction": "Left",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<|endoftext|>",
    },
}

FORMS = {
    "sentencepiece": ("llama", SENTENCEPIECE | {SETTINGS: LLAMA}),
    "sentencepiece, legacy": ("llama", SENTENCEPIECE | {SETTINGS: LLAMA | {"legacy": True}}),
    "sentencepiece, no settings": ("llama", SENTENCEPIECE),
    "sentencepiece, mistral": ("mistral", SENTENCEPIECE | {SETTINGS: LLAMA}),
    "sentencepiece, gemma": ("gemma2", SENTENCEPIECE | {SETTINGS: {"add_bos_token": True}}),
    "sentencepiece, phi3": ("phi3", SENTENCEPIECE | {SETTINGS: LLAMA | ADDED}),
    "sentencepiece, added_tokens.json": (
        "llama",
        SENTENCEPIECE | {SETTINGS: LLAMA, "added_tokens.json": {"<|end|>": 481, "<tool>": 480}},
    ),
    "vocab and merges": ("llama", PAIR | {SETTINGS: GPT2 | ADDED}),
    "vocab and merges, qwen2": ("qwen2", PAIR),
    "vocab and merges, gpt_neox": ("gpt_neox", PAIR),
    "added in the settings": ("llama", FAST | {SETTINGS: GENERIC | ADDED}),
    "objects in the settings": (
        "llama",
        FAST | {SETTINGS: {"eos_token": token("<|end|>", lstrip=True, __type="AddedToken")}},
    ),
    "objects in the map": (
        "llama",
        FAST
        | {
            SETTINGS: GENERIC | {"eos_token": "<|endoftext|>"},
            "special_tokens_map.json": {
                "eos_token": token("<|end|>", rstrip=True),
                "additional_special_tokens": ["<tool>"],
            },
        },
    ),
    "padding and truncation": ("llama", {"tokenizer.json": FAST["tokenizer.json"] | LEFT_ON}),
    "rebuilt with NFC": ("qwen2", FAST | {SETTINGS: GENERIC}),
    "byte-level, called Llama's": ("llama", FAST | {SETTINGS: LLAMA}),
}


def repository(directory, model_type, contents):
    return write_files(directory, {"config.json": {"model_type": model_type}} | contents)


def converted(directory):
    return convert(read_sources(directory), directory)


def ids(result):
    tokenizer = Tokenizer.from_str(result.tokenizer)
    return [tokenizer.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("form", FORMS)
def test_ids_and_special_tokens_are_transformers(tmp_path, form):
    directory = repository(tmp_path, *FORMS[form])
    expected, result = AutoTokenizer.from_pretrained(directory), converted(directory)

    assert ids(result) == [expected.encode(text) for text in TEXTS]
    assert Tokenizer.from_str(result.tokenizer).get_vocab() == expected.get_vocab()
    assert len(expected) >= 480
    assert result.special_tokens == expected.special_tokens_map
    assert result.split_special_tokens is False
    assert result.log == []


@pytest.mark.parametrize("name", ["llama-exl2", "qwen2-gptq", "gemma2-awq", "gpt-neox-awq"])
def test_the_fixtures_ids_are_transformers(name):
    expected = AutoTokenizer.from_pretrained(fixture_path(name))
    assert ids(converted(fixture_path(name))) == [expected.encode(text) for text in TEXTS]


@pytest.mark.parametrize("form", ["vocab and merges", "objects in the map"])
def test_files_from_windows_are_read_as_the_clean_ones(tmp_path, form):
    directory = repository(tmp_path, *FORMS[form])
    expected = AutoTokenizer.from_pretrained(directory)
    for path in directory.iterdir():
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert ids(converted(directory)) == [expected.encode(text) for text in TEXTS]


def test_the_files_own_splitting_rules_outrank_the_class(tmp_path):
    written = byte_level(pre_tokenizers.Digits(individual_digits=True))
    directory = repository(tmp_path, "llama", {"tokenizer.json": written, SETTINGS: GPT2})
    trained, result = Tokenizer.from_str(json.dumps(written)), converted(directory)

    assert ids(result) == [trained.encode(text).ids for text in TEXTS]
    assert "GPT2Tokenizer drops" in result.log[0][1]
    # When this fails, transformers has stopped dropping them, and the exception can go.
    assert ids(result) != AutoTokenizer.from_pretrained(directory)(TEXTS).input_ids


def test_a_class_for_another_kind_of_vocabulary_is_overruled(tmp_path):
    text = TEXTS[1]
    directory = repository(tmp_path / "a", "qwen2", SENTENCEPIECE)
    result = converted(directory)
    expected = SentencePieceProcessor(model_proto=sentencepiece_model()).encode(text)
    assert Tokenizer.from_str(result.tokenizer).encode(text).ids == expected
    assert "Qwen2Tokenizer" in result.log[0][1]

    directory = repository(tmp_path / "b", "gemma2", FAST)
    trained = Tokenizer.from_file(str(directory / "tokenizer.json"))
    assert ids(converted(directory)) == [trained.encode(text).ids for text in TEXTS]
    with pytest.raises(Exception, match="not found in the vocabulary"):  # The spaces.
        AutoTokenizer.from_pretrained(directory).encode(text)


def test_an_added_token_that_cannot_have_its_id_is_reported(tmp_path):
    settings = {"added_tokens_decoder": {"490": token("<tool>", special=True)}}
    directory = repository(tmp_path, "llama", FAST | {SETTINGS: settings})
    result = converted(directory)
    assert ids(result) == AutoTokenizer.from_pretrained(directory)(TEXTS).input_ids
    [(level, message)] = result.log
    assert level == "WARNING"
    assert "'<tool>' as token 490, but as in transformers it is token 480" in message


def test_a_repositorys_code_is_never_run(tmp_path):
    code = {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode(), SETTINGS: OWN_CODE}
    with pytest.raises(UserError, match=r"tokenizer_config.json names the class own.Own.*never"):
        converted(repository(tmp_path, "llama", SENTENCEPIECE | code))

    result = converted(repository(tmp_path, "llama", FAST | code))
    trained = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert ids(result) == [trained.encode(text).ids for text in TEXTS]
    assert "own.Own" in result.log[0][1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({}, "has no tokenizer.json, no tokenizer.model, no tekken.json, and no pair"),
        (
            {"vocab.json": {}},
            "has no tokenizer.json, no tokenizer.model, no tekken.json, and no pair",
        ),
        ({"tokenizer.json": b'{"model": {'}, "/tokenizer.json (Cannot"),
        ({"tokenizer.json": b"version https://git-lfs.github.com/spec/v1"}, "json is a Git LFS"),
        ({"tokenizer.model": sentencepiece_model()[:999]}, "/tokenizer.model ("),
        ({"tokenizer.model": b""}, "/tokenizer.model ("),
        (PAIR | {"vocab.json": b"{"}, "/vocab.json ("),
        (PAIR | {"merges.txt": b"\xff"}, "/merges.txt ("),
        (PAIR | {"merges.txt": b"no such", SETTINGS: GPT2}, "from config.json, merges.txt"),
        (PAIR | {SETTINGS: LLAMA}, "check `tokenizer_class`"),
        (PAIR, "check `tokenizer_class`"),
        (FAST | {SETTINGS: b"{"}, "/tokenizer_config.json is not valid JSON"),
        (FAST | {SETTINGS: {"eos_token": 3}}, "eos_token"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, contents, message):
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        converted(repository(tmp_path, "llama", contents))
    assert "\n" not in str(raised.value)
