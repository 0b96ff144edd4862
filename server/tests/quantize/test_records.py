"""The layouts of calibration files, and what is refused in them."""

import json
import re

import pytest
from loguru import logger

from text_generation_server.quantize import text_file
from text_generation_server.quantize.records import check_records, read_passages
from text_generation_server.utils.errors import UserError

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "It rose."}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
SOUND = '{"text": "a"}'


@pytest.fixture(autouse=True, params=[13, 1 << 18], ids=["small chunks", "one chunk"])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr(text_file, "_CHUNK_CHARACTERS", request.param)


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def chat_of(*messages):
    return json.dumps({"messages": messages})


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '\ufeff{"text": "a\u2028b"}\r\n\r\n"c"', ["a\u2028b\n", "c\n"]),
        ("a.jsonl", f"\ufeff{SOUND}\n" * 2, ["a\n", "a\n"]),
        ("a.txt", '{"text": "a"}\n{"text": "b"}\n', ["a\n", "b\n"]),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n]', ["a\n", "b\n"]),
        ("a.txt", '[\n{"text": "a"},\n{"text": "b"}\n]', ["a\n", "b\n"]),
        ("a.txt", '["a", "b"]', ["a\n", "b\n"]),
        ("a.txt", '{\n "text": "a"\n}\n{\n "text": "b"\n}', ["a\n", "b\n"]),
        ("a.txt", json.dumps([CHAT, CHAT]), [CHAT, CHAT]),
        ("a.jsonl", f"{json.dumps(CHAT)}\n" * 2, [CHAT, CHAT]),
        ("a.jsonl", chat_of(CALL), [[CALL | {"content": ""}]]),
        ("a.txt", "{braces}\n[1]", ["{braces}\n[1]\n"]),
        ("a.txt", "[1] A note\r\nends", ["[1] A note\nends\n"]),
        ("a.txt", '"Yes," she said.', ['"Yes," she said.\n']),
    ],
)
def test_layouts_of_files(name, content, expected, tmp_path):
    assert list(read_passages(written(tmp_path / name, content), 100)) == expected


def test_a_chunk_may_end_anywhere_in_a_record(tmp_path):
    record = json.dumps({"n": [-1.5e10, True, None, float("-inf")], "text": '🦀 "q" \\ é'})
    for shift in range(len(record)):
        path = written(tmp_path / "a.json", f"[{' ' * shift}{record},{record}]")
        assert list(read_passages(path, 100)) == ['🦀 "q" \\ é\n'] * 2


def test_text_is_cut_between_words_and_none_is_lost(tmp_path):
    path = written(tmp_path / "a.txt", "One two three four five\n\nsix seven")
    expected = ["One two", " three", " four", " five", "\n\nsix", " seven", "\n"]
    assert list(read_passages(path, 5)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{SOUND}\n\n{{"text": "b', "Record 2 of a.jsonl (line 3) is not valid JSON"),
        ("a.jsonl", f'{SOUND}\n{{"text": "b"\n{SOUND}', "Record 2 of a.jsonl (line 2) is not"),
        ("a.json", "[\n" + f"{SOUND},\n" * 250 + "{oops}]", "Record 251 of a.json (line 252) is"),
        ("a.json", "[" + f"{SOUND}," * 250 + '{"a": 1}]', "Record 251 of a.json (line 1) holds"),
        ("a.json", f"[{SOUND}\n{SOUND}]", "Record 2 of a.json (line 2) is not valid JSON"),
        ("a.json", f"[{SOUND}", "found the end of the file"),
        ("a.json", '["a"]\n["b"]', "goes on at line 2, after an array"),
        ("a.json", "[]", "neither text nor a chat"),
        ("a.json", "[" * 5000, "nested too deeply"),
        ("a.txt", "[{'text': 'a'}]", "a file that starts like JSON is read as JSON"),
        ("a.txt", "[[1, 2, 3]]", "neither text nor a chat"),
        ("a.jsonl", f'{SOUND}\n{{"body": "b"}}', "neither text nor a chat (keys: 'body')"),
        ("a.jsonl", chat_of({"role": "user", "said": "a"}), "\"content\" (keys: 'role', 'said')"),
        ("a.jsonl", chat_of({"role": "user", "content": None}), "; null: 'content')"),
        ("a.jsonl", chat_of({"who": "user", "content": "a"}), 'a message with no "role"'),
        ("a.jsonl", chat_of({"role": "user", "content": 0}), "a message that is not text"),
        ("a.jsonl", chat_of({"role": "user", "content": [{"image": "a"}]}), "(keys: 'image')"),
        ("a.jsonl", json.dumps({"messages": json.dumps(CHAT)}), "as JSON inside a string"),
        ("a.txt", b"\x1f\x8b\x08", "not UTF-8 text (line 1 has the byte 0x8b)"),
        ("a.txt", b"word\n" * 9 + b"caf\xe9", "not UTF-8 text (line 10 has the byte 0xe9)"),
        ("a.txt", "Plain words".encode("utf-16-le"), "line 1 has a NUL"),
        ("a.txt", "", "is empty"),
        ("a.jsonl", " \n" * 20, "is empty"),
        ("a.csv", "id,text\n1,a", "is a table"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_not_understood_is_named(name, content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=re.escape(message)):
        check_records(written(tmp_path / name, content).relative_to(tmp_path))


def test_keys_that_are_not_used_are_logged(tmp_path):
    path = written(tmp_path / "a.jsonl", json.dumps({"system": "Be brief.", "messages": CHAT}))
    lines = []
    sink = logger.add(lines.append, format="{message}")
    try:
        assert list(read_passages(path, 100)) == [CHAT]
    finally:
        logger.remove(sink)
    assert lines == [f"These keys of the records in {path} are not used: 'system'\n"]
