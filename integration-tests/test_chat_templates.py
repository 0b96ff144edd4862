"""Prompts are those of transformers, and calls are in the syntax of the template."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from harness import Launch, token_ids

CHAT = "/v1/chat/completions"
BOS = "<|endoftext|>"

MESSAGES = [
    {"role": "user", "content": " Héllo  there,\r\nit's <b>&me\x1f\u2028 漢字?\x1c\n"},
    {"role": "assistant", "content": "<think>\nwell\n</think>\n\nYes.", "reasoning_content": "hm"},
    {"role": "user", "content": "{{ 6 * 7 }} {% if %} {# me #} {{ bos_token }}", "name": "ann"},
]
DATA = {
    "zebra": "é\"\\\n\x01\x7f<&'>🦀",
    "items": [1, -2.5, 1e-5, 1e16, 100.0, True, None, [], {}],
    "apple": {"b": {"deep": "it's"}, "a": 2**63},
    "small": 1e-7,
    "flag": False,
    "nothing": None,
}
TOOL = {
    "type": "function",
    "function": {
        "name": "switch",
        "description": "Turns the lamp on or off <now>",
        "parameters": {
            "type": "object",
            "required": ["on"],
            "properties": {"on": {"type": "boolean"}},
        },
    },
}


def tool_turns(arguments):
    call = {"id": "a1", "type": "function", "function": {"name": "switch", "arguments": arguments}}
    return [
        {"role": "user", "content": "Lights on, please.", "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [call, call]},
        {"role": "tool", "content": "done", "tool_call_id": "a1"},
        {"role": "tool", "content": "again", "tool_call_id": "a1"},
    ]


@pytest.fixture(scope="module")
def model(smollm2_exl2, tmp_path_factory):
    """SmolLM2 with our templates, a tokenizer that adds BOS, and Mistral's special token."""
    directory = tmp_path_factory.mktemp("templates")
    named = directory / "additional_chat_templates"
    shutil.copytree(Path(__file__).parent / "templates", named)
    (named / "default.jinja").rename(directory / "chat_template.jinja")
    control = named / "control.jinja"
    control.write_bytes(control.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("config.json", "output.safetensors"):
        (directory / name).symlink_to(smollm2_exl2 / name)

    def renamed(name):
        return json.loads((smollm2_exl2 / name).read_text().replace("<repo_name>", "[TOOL_CALLS]"))

    text = {"Sequence": {"id": "A", "type_id": 0}}
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": BOS, "type_id": 0}}, text],
        "pair": [text],
        "special_tokens": {BOS: {"id": BOS, "ids": [0], "tokens": [BOS]}},
    }
    for name, changes in [
        ("tokenizer.json", {"post_processor": adds_bos}),
        ("tokenizer_config.json", {"bos_token": BOS}),
    ]:
        (directory / name).write_text(json.dumps(renamed(name) | changes))
    return directory


@pytest.fixture(scope="module")
def client(model):
    with Launch(model) as launch:
        yield launch.client()


@pytest.fixture(scope="module")
def oracle(model):
    return AutoTokenizer.from_pretrained(model)


def prompt(client, messages, tools=None, **variables):
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    return client.reply("/chat_tokenize", body)["templated_text"]


def expected(tokenizer, messages, **options):
    options = {"add_generation_prompt": True, **options}
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize("name", ["default", "strings", "values", "control"])
def test_every_feature_renders_as_in_transformers(client, oracle, name):
    variables = {"chat_template": name, "data": DATA, "enable_thinking": False}
    ours, theirs = prompt(client, MESSAGES, **variables), expected(oracle, MESSAGES, **variables)
    assert ours.split("\n") == theirs.split("\n")


def test_the_date_is_todays(client, oracle):
    before = expected(oracle, MESSAGES, chat_template="date")
    ours = prompt(client, MESSAGES, chat_template="date")
    assert ours in (before, expected(oracle, MESSAGES, chat_template="date"))


def test_smollm2s_own_template(server, tokenizer):
    for messages in (MESSAGES, [{"role": "system", "content": "Be brief."}, *MESSAGES]):
        assert prompt(server, messages) == expected(tokenizer, messages)


def test_a_prompt_has_one_bos(client, oracle):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    ids = oracle.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]

    assert token_ids(client.reply("/tokenize", {"inputs": "Hello"}))[0] == 0
    assert ids.count(0) == 1
    assert token_ids(client.reply("/chat_tokenize", body)["tokenize_response"]) == ids
    assert client.reply(CHAT, body)["usage"]["prompt_tokens"] == len(ids)


@pytest.mark.parametrize("begun", ["It is \n", "end", "|>"])
def test_a_last_message_of_the_assistant_is_continued(client, oracle, begun):
    messages = [*MESSAGES, {"role": "assistant", "content": begun}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt(client, messages) == expected(oracle, messages, **options)


def test_a_history_that_the_template_refuses_is_adapted(client, oracle):
    system = {"role": "system", "content": "Be brief."}
    first, answer, last = MESSAGES
    merged = {"role": "user", "content": f"Be brief.\n\n{first['content']}\n\n{last['content']}"}
    assert prompt(client, [system, first, last]) == expected(oracle, [merged])

    opened = [{"role": "user", "content": ""}, answer, last]
    assert prompt(client, [answer, last]) == expected(oracle, opened)


def test_tools_and_past_calls_reach_the_template_as_objects(client, oracle):
    ours = prompt(client, tool_turns('{"on": true}'), [TOOL])
    assert ours == expected(oracle, tool_turns({"on": True}), tools=[TOOL])


def test_a_template_without_tools_gets_them_as_text(client, oracle):
    call = '{"name": "switch", "arguments": {"on": true}}'
    listing = f"You have these functions: {json.dumps([TOOL])}"
    as_text = [
        {"role": "user", "content": f"{listing}\n\nLights on, please."},
        {"role": "assistant", "content": f"{call}\n{call}"},
        {"role": "user", "content": "Function result: done\nFunction result: again\n\nGo on."},
    ]
    body = {"messages": tool_turns('{"on": true}'), "tools": [TOOL], "tool_prompt": "Go on."}
    body["chat_template_kwargs"] = {"chat_template": "default"}
    ours = client.reply("/chat_tokenize", body)["templated_text"]
    assert ours.startswith(expected(oracle, as_text).rpartition("Go on.")[0] + "Go on.")


def test_the_list_of_tools_stays_in_the_system_turn(server):
    first, second = (prompt(server, tool_turns("{}")[:count], [TOOL]) for count in (1, 4))
    assert first.startswith(f"<|im_start|>system\nYou have these functions: {json.dumps([TOOL])}")
    assert second.startswith(first)


@pytest.mark.parametrize(
    ("name", "marker", "closer"),
    [("tool_use", "<tool_call>", "<|im_end|>"), ("call_list", "[TOOL_CALLS]", "]")],
)
def test_several_calls_are_written_in_the_templates_syntax(client, oracle, name, marker, closer):
    # With every token that could end the calls banned, they go on to the token limit.
    banned = {str(id_): -100 for text, id_ in oracle.get_vocab().items() if closer in text}
    body = {"messages": tool_turns("{}")[:1], "tools": [TOOL], "tool_choice": "required"}
    body |= {"chat_template_kwargs": {"chat_template": name}, "temperature": 0, "logprobs": True}
    (choice,) = client.reply(CHAT, body | {"logit_bias": banned, "max_tokens": 100})["choices"]
    first, second, *_ = choice["message"]["tool_calls"]

    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]).startswith(marker)
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "length")
    assert first["id"] != second["id"]
    for call in (first, second):
        assert call["function"]["name"] == "switch"
        assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})


def test_auto_turns_from_prose_to_a_call_at_a_special_token(client, oracle):
    marker = str(oracle.convert_tokens_to_ids("[TOOL_CALLS]"))
    body = {"messages": tool_turns("{}")[:1], "tools": [TOOL], "parallel_tool_calls": False}
    body |= {"chat_template_kwargs": {"chat_template": "call_list"}, "temperature": 0}
    (choice,) = client.reply(CHAT, body | {"logit_bias": {marker: 100}})["choices"]

    assert choice["finish_reason"] == "tool_calls"
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["switch"]
