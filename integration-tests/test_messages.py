"""`/v1/messages`, under the `anthropic` package's strict types and with Claude Code's requests."""

import anthropic
import pytest
from anthropic.types import ErrorResponse

from scripted import BLOCK_SIZE
from speakers import Speaker

CONTEXT = 32768
THOUGHT = "The file will say."
HELLO = {"model": "any", "max_tokens": 500, "messages": [{"role": "user", "content": "Hello."}]}
READ = {
    "name": "Read",
    "description": "Reads a file.",
    "input_schema": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "file_path": {"type": "string"},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
            "labels": {"type": "object", "propertyNames": {"type": "string"}},
        },
        "required": ["file_path"],
        "additionalProperties": False,
    },
}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module", params=["json_calls", "tagged_calls"])
def model(request):
    # The dialect has no effect on this API.
    with Speaker(request.param, dialect="tgi", context=CONTEXT) as model:
        yield model


@pytest.fixture
def client(model):
    with model.connect(anthropic.Anthropic) as client:
        yield client


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def whole_and_streamed(client, **request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message(), client.messages.create(**request)


def test_every_kind_of_block_is_the_same_whole_and_streamed(model, client):
    inputs = [{"file_path": "é.txt", "limit": 5}, {"file_path": "b", "labels": {"x": [1]}}]
    calls = "".join(model.call("Read", **given) for given in inputs)
    model.answer(f"Let me see.{calls}", thought=THOUGHT)
    request = {**HELLO, "tools": [READ], "thinking": {"type": "adaptive"}}
    prompt_tokens = client.messages.count_tokens(
        **{key: value for key, value in request.items() if key != "max_tokens"}
    ).input_tokens
    for message in whole_and_streamed(client, **request):
        thought, said, *uses = message.content
        assert (thought.thinking, said.text) == (THOUGHT, "Let me see.")
        assert [(use.name, use.input) for use in uses] == [("Read", given) for given in inputs]
        assert message.stop_reason == "tool_use"
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == prompt_tokens
    assert prompt_tokens == len(model.admissions[0].token_ids)


@pytest.mark.parametrize(
    ("fields", "said", "reason", "sequence"),
    [
        ({}, "123456", "end_turn", None),
        ({"max_tokens": 2}, "12", "max_tokens", None),
        ({"stop_sequences": ["45"]}, "123", "stop_sequence", "45"),
    ],
)
def test_a_message_says_why_it_stopped(model, client, fields, said, reason, sequence):
    model.answer("123456", thought=THOUGHT)
    for message in whole_and_streamed(client, **HELLO | fields):
        assert [block.text for block in message.content] == [said]
        assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_a_thinking_budget_closes_the_thought(model, client):
    def ramble(prompt):
        return ("" if prompt.endswith("<think>") else "<think>") + "~" * 2000

    # The grammar must refuse this script's first token until the thought is closed.
    model.say(ramble, if_forced="Done.<|end|>")
    thinking = {"type": "enabled", "budget_tokens": 1024}
    thought, said = client.messages.create(
        **HELLO | {"max_tokens": 2000}, thinking=thinking
    ).content
    assert set(thought.thinking) == {"~"} and 1020 <= len(thought.thinking) <= 1024
    assert said.text == "Done."


def test_claude_code_finishes_a_turn_from_the_prefix_cache(model, client):
    history = [
        {"role": "user", "content": [text("<system-reminder>Be brief."), text("Read a.txt.")]},
        {"role": "system", "content": "The directory is /src."},
    ]

    def take_turn():
        billing = f"x-anthropic-billing-header: cc_version=2.1.{len(history)}; cc_entrypoint=cli;"
        with client.beta.messages.stream(
            model="any",
            system=[text(billing), text("You are a coding agent. " * 200, **CACHED)],
            messages=history,
            tools=[READ, *({**READ, "name": f"Tool{number}"} for number in range(23))],
            max_tokens=32000,
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": '{"session_id": "1"}'},
            betas=["interleaved-thinking-2025-05-14"],
        ) as stream:
            return stream.get_final_message()

    call = model.call("Read", file_path="/src/a.txt")
    model.answer(call, "It is empty.", thought=THOUGHT)
    first = take_turn()
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "No lines."}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, text("Go on.", **CACHED)]},
        {"role": "system", "content": "The date has changed."},
    ]
    second = take_turn()

    assert second.content[-1].text == "It is empty."
    added = model.prompts[1].removeprefix(model.prompts[0])
    assert added.removeprefix("<think>").startswith(f"{THOUGHT}</think>{call}")
    assert all(part in added for part in ["No lines.", "Go on.", "The date has changed."])
    assert first.usage.input_tokens + 32000 > CONTEXT
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - BLOCK_SIZE


@pytest.mark.parametrize(
    ("key", "fields", "kind", "cause"),
    [
        (None, {"system": "x" * CONTEXT}, "invalid_request_error", "prompt is too long"),
        (None, {"max_tokens": 0}, "invalid_request_error", "max_tokens"),
        (None, {"extra_body": {"thread": {"type": "create"}}}, "invalid_request_error", "thread"),
        ("wrong", {}, "authentication_error", "key"),
        (None, {}, "api_error", "did not stop"),
        (None, {"stream": True}, "api_error", "did not stop"),
    ],
)
def test_an_error_has_anthropics_type(model, client, key, fields, kind, cause):
    model.say("This script has no end")
    with pytest.raises(anthropic.APIStatusError) as failure:
        list(client.with_options(api_key=key).messages.create(**HELLO | fields))
    error = ErrorResponse.model_validate(failure.value.body, strict=True).error
    assert error.type == kind and cause in error.message
