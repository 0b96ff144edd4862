"""What an agent meets late in a session: a full context, and a history with more than text."""

import anthropic
import langsmith
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from speakers import END, KEY, Speaker

CONTEXT = 2048
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "Hi"}
NOTE = "[The {} was omitted, because the model reads only text.]"


@pytest.fixture(scope="module")
def model():
    with Speaker("json_calls", context=CONTEXT, sampling_defaults={"temperature": 0.5}) as model:
        yield model


@pytest.fixture(autouse=True)
def no_tracing():
    with langsmith.tracing_context(enabled=False):
        yield


def langchain(model, **options):
    url = f"{model.client.url}/v1"
    return ChatOpenAI(model="tgi", base_url=url, api_key=KEY, max_retries=0, **options)


def prompt_of(model, route, history, **fields):
    model.answer("Hello")
    key = "input" if route == RESPONSES else "messages"
    model.client.reply(route, {key: history, "max_tokens": 50, **fields})
    return model.prompts[0]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_recognizes_a_prompt_that_is_too_long(model, use_responses_api):
    with pytest.raises(ContextOverflowError, match="This model's maximum context length is"):
        langchain(model, use_responses_api=use_responses_api).invoke("q" * CONTEXT)


def test_langchain_sends_a_thought_back_without_being_told_to(model):
    client = langchain(model, use_responses_api=True, store=False)
    model.answer(model.call("now"), "Noon", thought="A clock will say.")
    tools = [{"type": "function", "function": {"name": "now"}}]
    answer = client.invoke([USER], tools=tools)
    result = {"role": "tool", "tool_call_id": answer.tool_calls[0]["id"], "content": "12"}
    client.invoke([USER, answer, result], tools=tools)
    assert "A clock will say." in model.prompts[1]


def test_an_image_in_a_result_becomes_a_note(model):
    def chat(content):
        call = {"id": "a", "function": {"name": "f"}}
        result = {"role": "tool", "tool_call_id": "a", "content": content}
        return prompt_of(model, CHAT, [USER, {"role": "assistant", "tool_calls": [call]}, result])

    def responses(content):
        call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": ""}
        result = {"type": "function_call_output", "call_id": "a", "output": content}
        return prompt_of(model, RESPONSES, [USER, call, result])

    def messages(content):
        call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return prompt_of(model, MESSAGES, [USER, *turns])

    for render, part, kind in [
        (chat, {"type": "image_url", "image_url": {"url": "data:,"}}, "image"),
        (chat, {"type": "file", "file": {}}, "file"),
        (responses, {"type": "input_image", "image_url": "data:,"}, "image"),
        (responses, {"type": "input_file", "file_data": ""}, "file"),
        (messages, {"type": "image", "source": {"type": "base64", "data": ""}}, "image"),
        (messages, {"type": "document", "source": {"type": "base64", "data": ""}}, "document"),
    ]:
        assert render([part]) == render(NOTE.format(kind))
    model.router.wait_for("/v1/messages replaces each document in a tool's result")


def test_documents_of_plain_text_are_read_and_others_refused(model):
    text = [{"type": "text", "text": "Body"}]
    for block, expected in [
        ({"type": "document", "source": {"type": "text", "data": "Body"}}, "Title\nBody"),
        ({"type": "document", "source": {"type": "content", "content": text}}, "Title\nBody"),
        ({"type": "search_result", "source": "notes", "content": text}, "Title\nnotes\nBody"),
    ]:
        message = {"role": "user", "content": [{**block, "title": "Title"}]}
        assert expected + END in prompt_of(model, MESSAGES, [message])
    for kind in ("document", "image"):
        message = {"role": "user", "content": [{"type": kind, "source": {"type": "base64"}}]}
        with pytest.raises(anthropic.BadRequestError, match="for a text model"):
            client = model.connect(anthropic.Anthropic)
            client.messages.create(model="tgi", max_tokens=9, messages=[message])


def test_what_hosted_tools_did_is_left_out(model):
    def around(route, *items):
        return prompt_of(model, route, [USER, *items, USER])

    empty = {"role": "assistant", "content": ""}
    items = [{"type": "web_search_call"}, {"type": "mcp_call"}, {**empty, "content": None}]
    assert around(RESPONSES, *items) == around(RESPONSES, empty)
    model.router.wait_for("/v1/responses leaves the items of hosted tools")

    blocks = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]
    said = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "Found"}]}
    assert around(MESSAGES, said) == around(MESSAGES, {**said, "content": "Found"})
    model.router.wait_for("/v1/messages leaves the blocks of Anthropic's own tools")


def test_nested_fields_that_are_ignored_are_logged(model):
    tool = {"name": "f", "input_schema": {}, "cache_control": {}, "input_examples": [{}]}
    output = {"effort": "low", "task_budget": {"total": 5}}
    prompt_of(model, MESSAGES, [USER], tools=[tool], output_config=output)
    text = {"verbosity": "low", "format": {"type": "text", "description": "x"}}
    prompt_of(model, RESPONSES, [USER], text=text, reasoning={"summary": "auto"})
    prompt_of(model, CHAT, [USER], reasoning={"enabled": True, "exclude": True})
    model.router.wait_for("reasoning.exclude")
    logged = {line.split('"')[1] for line in model.router.log if "not know the field" in line}
    assert logged == {
        *["tools.input_examples", "output_config.task_budget", "reasoning.exclude"],
        *["text.verbosity", "text.format.description"],
    }


def test_the_end_of_the_turn_takes_no_place_among_the_stop_tokens(model):
    assert prompt_of(model, CHAT, [USER], stop_token_ids=[1] * 1024)


def test_a_response_repeats_the_sampling_values_that_were_used(model):
    model.answer("Hello")
    response = model.client.reply(RESPONSES, {"input": "Hi"})
    assert (response["temperature"], response["top_p"]) == (0.5, 1)
    assert model.admissions[0].sampling.temperature == 0.5


def test_anthropics_sdk_reads_the_request_id(model):
    model.answer("Hello")
    message = model.connect(anthropic.Anthropic).messages.create(
        model="tgi", max_tokens=9, messages=[USER], extra_headers={"x-request-id": "mine"}
    )
    assert message._request_id == "mine"
