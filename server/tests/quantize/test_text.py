"""Calibration files as people save them, tokenized as transformers would."""

import json
import tracemalloc

import pytest
from transformers import AutoTokenizer

from checkpoint_files import copy_fixture, edit_json, fixture_path
from dense_twins import write_text
from text_generation_server.quantize.text import Tokenizer, calibration_windows, leading_text
from text_generation_server.utils.errors import UserError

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
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", r"is not valid \(Expected an expression"),
        ("{{ raise_exception('No.') }}", r"refuses a chat .*\(No\.\)"),
    ],
)
def test_chats_need_a_template_that_takes_them(template, message, tmp_path):
    model = copy_fixture("llama-exl2", tmp_path)
    edit_json(model / "tokenizer_config.json", chat_template=template)
    (tmp_path / "a.jsonl").write_text(json.dumps(CHAT))
    with pytest.raises(UserError, match=message):
        windows(tmp_path / "a.jsonl", 1, 4, model=model)


def test_a_template_sees_a_fixed_date_and_the_special_tokens(tmp_path):
    model = copy_fixture("llama-exl2", tmp_path)
    (model / "chat_template.jinja").write_text(
        "{{ bos_token }}{{ strftime_now('%d %b %Y') }}"
        "{% generation %}{{ messages[1].content }}{% endgeneration %}"
    )
    bos = AutoTokenizer.from_pretrained(model).bos_token
    assert Tokenizer(model, 500).render(CHAT) == f"{bos}01 Jan 2025It rose."


def test_windows_start_as_prompts_do_and_follow_the_seed(tmp_path):
    path = write_text(tmp_path / "a.txt")
    first = windows(path, 4, 16)
    assert {window[0] for window in first} == {AutoTokenizer.from_pretrained(MODEL).bos_token_id}
    assert first == windows(path, 4, 16) != windows(path, 4, 16, seed=1)


def test_a_role_that_the_template_passes_over_is_refused(tmp_path):
    model = copy_fixture("llama-exl2", tmp_path)
    template = "{% for m in messages if m.role != 'bot' %}{{ m.content }}{% endfor %}"
    edit_json(model / "tokenizer_config.json", chat_template=template)
    tokenizer = Tokenizer(model, 500)
    assert tokenizer.render([CHAT[0], CHAT[1] | {"role": "model"}]) == "Why?It rose."
    with pytest.raises(UserError, match="leaves out messages whose role is 'bot'"):
        tokenizer.render([CHAT[0], CHAT[1] | {"role": "bot"}])


def test_evaluation_reads_the_records_and_not_their_json(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(json.dumps([{"text": "First."}, {"messages": CHAT}, {"text": "Last."}]))
    chat = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(CHAT, tokenize=False)
    assert leading_text(Tokenizer(MODEL, 500), path, 1000) == f"First.\n{chat}Last.\n"
    assert leading_text(Tokenizer(MODEL, 500), path, 10) == f"First.\n{chat[:3]}"


@pytest.mark.parametrize("scaling", ["prose", "lines", "array"])
def test_a_large_file_is_never_whole_in_memory(scaling, tmp_path):
    records = [json.dumps({"text": "A word or two. " * 200})] * 4000
    content = {"prose": "Some " + "".join(records), "lines": "\n".join(records)}
    path = tmp_path / "large.txt"
    size = path.write_text(content.get(scaling, f"[{','.join(records)}]"))
    tokenizer = Tokenizer(MODEL, 500)
    tracemalloc.start()
    try:
        calibration_windows(tokenizer, path, 2, 512, 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 4
