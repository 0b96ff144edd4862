"""The one file that the router reads, made from files as Python and Windows editors write them."""

import json
import math
import re
from codecs import BOM_UTF8

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from logged import logged_warnings
from text_generation_server.checkpoint import tokenizer
from text_generation_server.utils.errors import UserError
from tokenizer_files import TEXTS, write_files

pytestmark = pytest.mark.usefixtures("conversions")

SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"
RECOMMENDED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1.1}


def prepared(model, contents):
    text = tokenizer.prepare(write_files(model, contents)).read_text(encoding="utf-8")
    return json.loads(text, parse_constant=pytest.fail)  # NaN and Infinity are not JSON.


def test_the_tokens_are_as_transformers_resolves_them(model):
    settings = {"eos_token": "<|endoftext|>", "split_special_tokens": True}
    contents = {SETTINGS: settings, "special_tokens_map.json": {"eos_token": "<|end|>"}}
    file, expected = prepared(model, contents), AutoTokenizer.from_pretrained(model)
    assert file["special_tokens"] == expected.special_tokens_map == {"eos_token": "<|end|>"}
    assert file["split_special_tokens"] is True
    loaded = Tokenizer.from_str(json.dumps(file["tokenizer"]))
    loaded.encode_special_tokens = True
    assert [loaded.encode(text).ids for text in TEXTS] == expected(TEXTS).input_ids


def test_each_place_for_templates_overrides_the_later_ones(model):
    listed = [{"name": "rag", "template": "r"}, {"name": "default", "template": "b"}]
    (model / "additional_chat_templates").mkdir()
    for name, content, templates, origin in [
        (SETTINGS, {"chat_template": None}, {}, "processor_config"),
        ("processor_config.json", {"chat_template": "a"}, {"default": "a"}, "processor_config"),
        (SETTINGS, {"chat_template": listed}, {"default": "b", "rag": "r"}, "tokenizer_config"),
        (SETTINGS, {"chat_template": {"rag": "s"}}, {"rag": "s"}, "tokenizer_config"),
        ("chat_template.json", {"chat_template": "c"}, {"default": "c"}, "template_files"),
        ("chat_template.jinja", BOM_UTF8 + b"d", {"default": "d"}, "template_files"),
        ("additional_chat_templates/v1.2.txt", b"e", {"default": "d"}, "template_files"),
        (
            "additional_chat_templates/v1.2.jinja",
            "é".encode(),
            {"default": "d", "v1.2": "é"},
            "template_files",
        ),
    ]:
        file = prepared(model, {name: content})
        assert (file["chat_templates"], file["chat_template_origin"]) == (templates, origin)


def test_eos_ids_come_from_the_first_place_that_names_any(model):
    config = {"model_type": "llama", "text_config": {"eos_token_id": 7}}
    for name, content, ids in [
        (GENERATION, {"eos_token_id": None}, []),
        ("config.json", config, [7]),
        ("config.json", config | {"eos_token_id": 0}, [0]),
        (GENERATION, {"eos_token_id": [3, 4]}, [3, 4]),
        (GENERATION, {"eos_token_id": []}, []),
    ]:
        assert prepared(model, {name: content})["eos_token_ids"] == ids


@pytest.mark.parametrize(
    ("written", "length"),
    [(100, 100), (100.0, 100), *((n, None) for n in (None, 0, -1, 10**30, math.inf, math.nan))],
)
def test_the_length_limit(model, written, length):
    assert prepared(model, {SETTINGS: {"model_max_length": written}})["model_max_length"] == length


@pytest.mark.parametrize(
    ("written", "defaults"),
    [
        ({"top_k": None, "max_length": 20}, {}),
        ({"do_sample": True, **RECOMMENDED}, RECOMMENDED),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
    ],
)
def test_sampling_defaults(model, written, defaults):
    assert prepared(model, {GENERATION: written})["sampling_defaults"] == defaults


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, math.nan, 1e300, "hot", True)),
        *(("top_k", value) for value in (-2, 1.5, 2**31)),
        ("top_p", 95),
        ("repetition_penalty", 0),
    ],
)
def test_a_bad_sampling_default_is_left_out_with_a_warning(model, name, value):
    with logged_warnings() as warnings:
        file = prepared(model, {GENERATION: {name: value, "min_p": 0.1}})
    assert file["sampling_defaults"] == {"min_p": 0.1}
    assert any(name in warning and GENERATION in warning for warning in warnings)


def test_what_python_and_windows_write_is_read(model):
    template = 'é" NaN \\ Infinity'
    values = {"NaN": [math.nan, -math.inf], "eos_token_id": 5, "chat_template": template}
    content = BOM_UTF8 + json.dumps(values).encode() + b"\r\n"
    file = prepared(model, {GENERATION: content, "chat_template.json": content})
    assert (file["eos_token_ids"], file["chat_templates"]) == ([5], {"default": template})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (GENERATION, 3, "must hold a JSON object"),
        (GENERATION, b'{"cut short\\', "is not valid JSON"),
        (GENERATION, {"eos_token_id": "</s>"}, "must be a token id"),
        (GENERATION, {"eos_token_id": [2, -1]}, "must be a token id"),
        (GENERATION, {"eos_token_id": True}, "must be a token id"),
        (SETTINGS, {"model_max_length": "long"}, "must be a number"),
        (SETTINGS, {"chat_template": 3}, "must be text"),
        (SETTINGS, {"chat_template": [{"name": "default"}]}, "must be text"),
        ("chat_template.json", {"chat_template": "\ud800"}, "must be text"),
        ("processor_config.json", b"{", "is not valid JSON"),
        ("chat_template.jinja", b"\xff", "is not UTF-8"),
        ("chat_template.jinja", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_broken_file_is_named(model, name, content, message):
    with pytest.raises(UserError, match=f"{re.escape(str(model / name))} .*{message}"):
        prepared(model, {name: content})
