"""What agents send to the chat route, with replies checked against the SDKs' strict types."""

import json

import anthropic
import openai
import pytest

from scripted import EOS, ScriptedModel

# Calls are JSON between tags, results name their call, and thoughts go back into the prompt.
TEMPLATE = """
{%- if tools %}[tools]{{ tools | tojson }} Write <tool_call>, the call and </tool_call>.{% endif %}
{%- for message in messages %}[{{ message.role }}]
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{%- if message.role == "tool" %}{{ message.tool_call_id }}: {% endif %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

USER = {"role": "user", "content": "Hello"}
HI = {"type": "text", "text": "Hi"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "time", "parameters": CITY}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def call(name, arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(scope="module")
def model():
    flags = ["--api-dialect", "openai", "--served-model-name", "org/mine"]
    with ScriptedModel(TEMPLATE, *flags, added=MARKERS, context=4096) as model:
        yield model


@pytest.fixture(scope="module")
def client(model):
    return openai.OpenAI(
        base_url=f"{model.client.url}/v1",
        api_key="none",
        max_retries=0,
        _strict_response_validation=True,
    )


def chat(client, messages=(USER,), **fields):
    return client.chat.completions.create(model="org/mine", messages=messages, **fields)


def test_functions_are_answered_with_a_function_call(model, client):
    model.say(call("time") + EOS, seed=0)
    fields = {"functions": FUNCTIONS, "function_call": {"name": "time"}}

    [choice] = chat(client, **fields).choices
    assert (choice.finish_reason, choice.message.content) == ("function_call", None)
    assert choice.message.tool_calls is None
    whole = choice.message.function_call
    assert (whole.name, json.loads(whole.arguments)) == ("time", {"city": "Oslo"})

    chunks = [chunk.choices[0] for chunk in chat(client, stream=True, **fields)]
    pieces = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert [piece.name for piece in pieces if piece.name] == ["time"]
    assert "".join(piece.arguments for piece in pieces) == whole.arguments
    assert chunks[-1].finish_reason == "function_call"
    assert not any(chunk.delta.tool_calls for chunk in chunks)


def test_a_function_call_and_its_result_are_rendered_as_a_tools(model, client):
    model.say(EOS)
    asked = {"role": "assistant", "content": None}
    asked["function_call"] = {"name": "time", "arguments": ""}
    result = {"role": "function", "name": "time", "content": "noon"}
    chat(client, [USER, asked, result], functions=FUNCTIONS)
    assert f"[assistant]{call('time', '{}')}{EOS}[tool]call00001: noon{EOS}" in model.prompts[0]


def test_tools_win_over_functions(model, client):
    model.say(call("time") + EOS)
    reply = chat(client, tools=TOOLS, functions=[{"name": "older"}], function_call="none")
    assert reply.choices[0].message.tool_calls[0].function.name == "time"
    assert "older" not in model.prompts[0]


@pytest.mark.parametrize(
    ("message", "rendered"),
    [
        ({}, ""),
        ({"content": None, "tool_calls": [], "function_call": None}, ""),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, HI]}, "<think>Hm</think>Hi"),
        ({"content": [{"type": "thinking", "thinking": [HI]}]}, "<think>Hi</think>"),
        ({"content": "Hi", "reasoning": "Hm"}, "<think>Hm</think>Hi"),
        ({"content": "Hi", "reasoning": "Hm", "reasoning_content": "Hm"}, "<think>Hm</think>Hi"),
    ],
)
def test_what_agents_send_back_is_rendered(model, client, message, rendered):
    model.say(EOS)
    chat(client, [USER, {"role": "assistant", **message}, USER])
    assert f"[assistant]{rendered}{EOS}[user]" in model.prompts[0]


def test_allowed_tools_shows_every_tool_but_lets_the_model_call_only_some(model, client):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    model.say(call("time") + EOS)
    assert chat(client, **fields).choices[0].message.tool_calls[0].function.name == "time"
    assert "weather" in model.prompts[0]

    for script in (call("weather"), "Hello"):
        model.say(script + EOS)
        with pytest.raises(openai.APIStatusError, match="the grammar forbids"):
            chat(client, **fields)


def test_a_thought_is_apart_from_the_answer_and_has_no_stop_strings(model, client):
    model.say(f"<think>a.b</think>c.{EOS}")
    reply = chat(client, stop=".")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("a.b", "c")
    assert reply.usage.completion_tokens_details.reasoning_tokens >= len("a.b")

    deltas = [chunk.choices[0].delta for chunk in chat(client, stop=".", stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "a.b"
    assert "".join(delta.content for delta in deltas) == "c"


def test_a_thought_stays_in_the_content_in_the_tgi_dialect():
    with ScriptedModel(TEMPLATE, added=MARKERS) as model:
        model.say(f"<think>a</think>b{EOS}")
        [choice] = model.client.reply("/v1/chat/completions", {"messages": [USER]})["choices"]
    assert choice["message"] == {"role": "assistant", "content": "<think>a</think>b"}


def test_a_budget_closes_the_thought(model, client):
    model.say(f"<think>{'x' * 50}", if_forced=f"Hi{EOS}")
    message = chat(client, extra_body={"thinking_token_budget": 5}).choices[0].message
    assert message.content == "Hi"
    assert 0 < len(message.reasoning_content) <= 5


def test_a_long_chat_is_truncated_only_on_request(model, client):
    model.say(EOS)
    messages = [{"role": "user", "content": "x" * 5000}, {"role": "assistant"}, USER]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        chat(client, messages)
    chat(client, messages, extra_body={"truncation": "auto"})
    assert model.prompts == [f"[user]Hello{EOS}[assistant]"]


def test_both_sdks_read_the_models(model, client):
    [listed] = client.models.list()
    assert listed == client.models.retrieve("org/mine") == client.models.retrieve("scripted")
    assert (listed.id, listed.max_model_len) == ("org/mine", 4096)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")

    other = anthropic.Anthropic(
        base_url=model.client.url, api_key="none", _strict_response_validation=True
    )
    [listed] = other.models.list()
    assert listed == other.models.retrieve("org/mine")
    assert (listed.id, listed.max_input_tokens) == ("org/mine", 4095)
