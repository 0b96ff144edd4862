"""A tokenizer that is only `tekken.json`, against what mistral-common made of the same file."""

import re
from codecs import BOM_UTF8

import pytest
from tokenizers import Tokenizer

from checkpoint_files import FIXTURES, read_json
from text_generation_server.checkpoint.tokenizer import read_sources
from text_generation_server.checkpoint.tokenizer.conversion import convert
from text_generation_server.utils.errors import UserError
from tokenizer_files import write_files

TEKKEN = read_json(FIXTURES / "tekken/tekken.json")
EXPECTED = read_json(FIXTURES / "tekken/expected.json")
LISTED = [
    {"rank": rank, "token_str": text, "is_control": True}
    for rank, text in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])
]


def converted(directory, contents):
    write_files(directory, {"config.json": {"model_type": "mistral"}} | contents)
    return convert(read_sources(directory), directory)


@pytest.mark.parametrize(
    "contents",
    [
        {"tekken.json": TEKKEN},
        {"tekken.json": BOM_UTF8 + (FIXTURES / "tekken/tekken.json").read_bytes()},
        {"tekken.json": TEKKEN, "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}},
    ],
)
def test_ids_are_mistral_commons(tmp_path, contents):
    result = converted(tmp_path, contents)
    tokenizer = Tokenizer.from_str(result.tokenizer)
    for text, ids in EXPECTED["ids"].items():
        assert (tokenizer.encode(text).ids, tokenizer.decode(ids)) == (ids, text)
    special = EXPECTED["special_tokens"]
    assert tokenizer.encode("".join(special)).ids == [1, *range(len(special))]
    assert tokenizer.get_vocab_size() == EXPECTED["vocab_size"]
    assert [result.special_tokens[name] for name in ("bos_token", "eos_token")] == ["<s>", "</s>"]
    assert result.log == []


def test_later_versions_list_their_special_tokens(tmp_path):
    later = TEKKEN | {"config": TEKKEN["config"] | {"version": "v13"}}
    with pytest.raises(UserError, match="version v13 must have `special_tokens`"):
        converted(tmp_path, {"tekken.json": later})
    result = converted(tmp_path, {"tekken.json": later | {"special_tokens": LISTED}})
    tokenizer = Tokenizer.from_str(result.tokenizer)
    assert tokenizer.encode("[THINK]<SPECIAL_4>").ids == [1, 3, 4]
    assert {text: tokenizer.encode(text).ids for text in EXPECTED["ids"]} == EXPECTED["ids"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"config": {', "/tekken.json ("),
        ([], "/tekken.json (it has no `config`"),
        (TEKKEN | {"vocab": None}, "cannot build a tokenizer from config.json, tekken.json"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        converted(tmp_path, {"tekken.json": content})
