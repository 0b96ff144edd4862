"""Calibration files as people save them, tokenized as transformers would."""

import json

import pytest
from transformers import AutoTokenizer

from checkpoint_files import copy_fixture, edit_json, fixture_path
from dense_twins import write_text
from text_generation_server.errors import UserError
from text_generation_server.quantize.records import read_records
from text_generation_server.quantize.text import Tokenizer, calibration_windows

MODEL = fixture_path("llama-exl2")
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "It rose."}]
IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}, CHAT[1]]
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "It rose."}]


def windows(path, samples, length, seed=0, model=MODEL):
    return calibration_windows(Tokenizer(model, 500), path, samples, length, seed).tolist()


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "id": 7},
        CHAT,
        {"messages": IN_PARTS},
        {"conversations": SHAREGPT},
        {"prompt": "Why?", "completion": "It rose."},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_chats_go_through_the_template(record, tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text(f"{json.dumps(record)}\n" * 2)
    expected = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(CHAT)["input_ids"]
    assert windows(path, 2, len(expected)) == [expected] * 2


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '\ufeff{"text": "a\u2028b"}\r\n\r\n"c"', ["a\u2028b", "c"]),
        ("a.txt", '{"text": "a"}\n{"text": "b"}\n', ["a", "b"]),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n]', ["a", "b"]),
        ("a.jsonl", json.dumps(CHAT), [CHAT]),
        ("a.txt", "{braces}\n[1]", ["{braces}\n[1]"]),
    ],
)
def test_layouts_of_files(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_records(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b', "Line 3 of .* is not a JSON record"),
        (b'{"text": "a"}\n{"body": "b"}', "Line 2 of .* neither text nor a chat"),
        (b'{"messages": [{"role": "user", "content": 3}]}', "a message that is not text"),
        (b"\x1f\x8b\x08", "not UTF-8"),
    ],
)
def test_a_bad_record_is_named(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_records(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('No.') }}", r"refuses a chat .*\(No\.\)"),
    ],
)
def test_chats_need_a_template_that_takes_them(template, message, tmp_path):
    model = copy_fixture("llama-exl2", tmp_path)
    edit_json(model / "tokenizer_config.json", chat_template=template)
    (tmp_path / "a.jsonl").write_text(json.dumps(CHAT))
    with pytest.raises(UserError, match=message):
        windows(tmp_path / "a.jsonl", 1, 4, model=model)


def test_windows_start_as_prompts_do_and_follow_the_seed(tmp_path):
    path = write_text(tmp_path / "a.txt")
    first = windows(path, 4, 16)
    assert {window[0] for window in first} == {AutoTokenizer.from_pretrained(MODEL).bos_token_id}
    assert first == windows(path, 4, 16) != windows(path, 4, 16, seed=1)
