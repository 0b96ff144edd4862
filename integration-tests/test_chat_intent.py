"""Chats return what the model meant, in replies that pass the `openai` package's strict types."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import ErrorObject

from speakers import Speaker

CONTEXT = 4096
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello."}]}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module", params=["json_calls", "tagged_calls"])
def model(request):
    with Speaker(request.param, context=CONTEXT) as model:
        yield model


@pytest.fixture
def client(model):
    with model.connect(openai.OpenAI, "/v1") as client:
        yield client


def object_of(**properties):
    return {"type": "object", "properties": properties}


def tools(**properties):
    return [
        {"type": "function", "function": {"name": "act", "parameters": object_of(**properties)}}
    ]


def json_format(**properties):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": object_of(**properties)}}


def ask(client, **fields):
    """Returns the thought, the content and the calls' arguments, which a stream must give too."""
    request = {**HELLO, **fields}
    state = ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(**request, stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    replies = []
    for reply in (client.chat.completions.create(**request), state.get_final_completion()):
        message = reply.choices[0].message
        calls = [json.loads(call.function.arguments) for call in message.tool_calls or []]
        assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        replies.append((getattr(message, "reasoning_content", None), message.content or "", calls))
    assert replies[0] == replies[1]
    return replies[0]


def test_a_thought_a_text_and_two_calls_come_apart(model, client):
    thought = f"I could write {model.call('act', n=0)}, or <call>nonsense."
    model.answer("Both." + model.call("act", n=1) + model.call("act", n=2), thought=thought)
    reply = ask(client, tools=tools(n=INTEGER), logprobs=True)
    assert reply == (thought, "Both.", [{"n": 1}, {"n": 2}])


def test_an_escaped_character_stays_itself(model, client):
    model.answer(r'{"place": "caf\u00e9"}')
    _, content, _ = ask(client, response_format=json_format(place=STRING))
    assert json.loads(content) == {"place": "café"}
    model.answer(model.call("act", places=["café"]).replace("é", r"\u00e9"))
    places = {"type": "array", "items": STRING}
    assert ask(client, tools=tools(places=places)) == (None, "", [{"places": ["café"]}])


def test_properties_may_come_in_another_order_than_the_schemas(model, client):
    properties, meant = {"start": INTEGER, "count": INTEGER}, {"count": 20, "start": 40}
    model.answer(json.dumps(meant))
    assert json.loads(ask(client, response_format=json_format(**properties))[1]) == meant
    model.answer(model.call("act", **meant))
    assert ask(client, tools=tools(**properties)) == (None, "", [meant])


def test_json_with_a_name_is_an_answer_where_a_call_is_bare_json():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
    answer = '{"name": "Kari", "age": 41}'
    with Speaker("json_calls", chat_templates={"default": template}) as model:
        client = model.connect(openai.OpenAI, "/v1")
        model.say(f"{answer}</s>")
        assert ask(client, tools=tools(n=INTEGER)) == (None, answer, [])
        model.say('{"name": "act", "arguments": {"n": 1}}</s>')
        assert ask(client, tools=tools(n=INTEGER)) == (None, "", [{"n": 1}])


def test_an_object_without_listed_properties_keeps_its_keys(model, client):
    meant = {"headers": {"accept": "text/html", "retries": 2}}
    model.answer(model.call("act", **meant))
    assert ask(client, tools=tools(headers=object_of())) == (None, "", [meant])


def test_a_call_that_does_not_fit_its_schema_is_still_forbidden(model, client):
    model.answer(model.call("act", n="many"))
    with pytest.raises(openai.InternalServerError, match="the grammar forbids"):
        client.chat.completions.create(**HELLO, tools=tools(n=INTEGER))


def test_errors_are_openais_objects(model, client):
    create = client.chat.completions.create
    with pytest.raises(openai.BadRequestError) as too_long:
        create(model="any", messages=[{"role": "user", "content": "x" * CONTEXT}])
    with pytest.raises(openai.AuthenticationError) as wrong_key:
        client.with_options(api_key="wrong").chat.completions.create(**HELLO)
    model.say("This script has no end")
    with pytest.raises(openai.APIError, match="did not stop") as in_stream:
        list(create(**HELLO, stream=True))
    bodies = [caught.value.body for caught in (too_long, wrong_key, in_stream)]
    codes = [ErrorObject.model_validate(body, strict=True).code for body in bodies]
    assert codes == ["context_length_exceeded", "invalid_api_key", "server_error"]


def test_tgis_clients_get_a_thought_only_where_it_does_no_harm():
    with Speaker("json_calls", dialect="tgi") as model:

        def message(**fields):
            reply = model.client.reply("/v1/chat/completions", HELLO | fields)
            return reply["choices"][0]["message"]

        model.answer("yes", thought="Is it?")
        choice = {"response_format": {"type": "regex", "value": "yes|no"}}
        assert message()["content"].endswith("Is it?</think>yes")
        assert message(**choice) == {
            "role": "assistant",
            "content": "yes",
            "reasoning_content": "Is it?",
        }
        assert message(**choice, max_tokens=4) == {"role": "assistant", "content": "yes"}
