"""`/v1/chat/completions`, through the real clients."""

import asyncio
import json
import re
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
import text_generation
from huggingface_hub import AsyncInferenceClient, InferenceClient

from harness import TIMEOUT

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris, in celsius?"}]
GREEDY = {"model": "any", "temperature": 0}


class Forecast(pydantic.BaseModel):
    """Gets the weather in a city."""

    city: Annotated[str, pydantic.Field(max_length=12)]
    unit: Literal["celsius", "fahrenheit"]


class Trip(pydantic.BaseModel):
    days: Annotated[int, pydantic.Field(ge=1, le=9)]
    stops: Annotated[list[Forecast], pydantic.Field(min_length=1, max_length=2)]
    booked: bool | None


SCHEMAS = {
    "get_weather": Forecast.model_json_schema(),
    "get_time": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]


@pytest.fixture(scope="module")
def chat(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.chat.completions


@pytest.fixture(scope="module")
def capital(server, tokenizer):
    """The native route's answer to the prompt that transformers writes."""
    prompt = tokenizer.apply_chat_template(CAPITAL, add_generation_prompt=True, tokenize=False)
    answer = server.generate(prompt, max_new_tokens=12)
    assert "Paris" in answer["generated_text"]
    return answer


def test_openai_gets_the_native_answer_whole_or_streamed(chat, capital):
    request = {"messages": CAPITAL, "max_tokens": 12, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = chat.create(**request, top_p=1, presence_penalty=0, n=1)
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot

    tokens = capital["details"]["tokens"]
    for response in (whole, streamed):
        (choice,) = response.choices
        entries = choice.logprobs.content
        assert choice.message.role == "assistant"
        assert choice.message.content == capital["generated_text"]
        assert [bytes(entry.bytes).decode() for entry in entries] == [t["text"] for t in tokens]
        assert [entry.logprob for entry in entries] == [token["logprob"] for token in tokens]
        assert all(entry.top_logprobs[0].token == entry.token for entry in entries)
        assert response.usage.completion_tokens == len(tokens)
        assert 0 < response.usage.prompt_tokens_details.cached_tokens < response.usage.prompt_tokens


def test_choices_differ_and_stream_as_they_come_whole(chat):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Tell me a story."}]}]
    request = {"model": "any", "messages": messages, "n": 3, "seed": 1, "max_tokens": 12}
    whole = [choice.message.content for choice in chat.create(**request, stop=".").choices]
    with chat.stream(**request, stop=".") as stream:
        streamed = stream.until_done().current_completion_snapshot.choices

    assert len(set(whole)) == 3
    assert [choice.message.content for choice in streamed] == whole


def test_an_assistants_message_is_continued(chat):
    begun = {"role": "assistant", "content": "The capital of France is "}
    response = chat.create(messages=[*CAPITAL, begun], max_tokens=1, **GREEDY)
    assert response.choices[0].message.content == " Paris"


@pytest.mark.parametrize("seed", range(3))
def test_parse_gets_its_model(chat, seed):
    request = {"model": "any", "messages": WEATHER, "temperature": 1.5, "seed": seed}
    (choice,) = chat.parse(**request, response_format=Trip).choices

    assert isinstance(choice.message.parsed, Trip)
    assert set(json.loads(choice.message.content)) == {"days", "stops", "booked"}


def test_a_regex_holds_and_a_bad_one_is_refused(chat):
    def answer(regex):
        constraint = {"type": "regex", "value": regex}
        return chat.create(messages=CAPITAL, response_format=constraint, **GREEDY).choices[0]

    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        answer("(")
    assert "grammar is not valid" in refusal.value.body
    choice = answer(r"\d{3}-[é漢]{2}")
    assert re.fullmatch(r"[0-9]{3}-[é漢]{2}", choice.message.content)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_a_demanded_call_fits_its_schema(chat, tool_choice):
    request = {"model": "any", "messages": WEATHER, "temperature": 1.5, "seed": 0, "n": 4}
    choices = chat.create(**request, tools=TOOLS, tool_choice=tool_choice).choices

    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        assert tool_choice == "required" or call.function.name == "get_weather"
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    assert len({choice.message.tool_calls[0].id for choice in choices}) == 4


def test_a_streamed_call_is_parsed_and_its_result_goes_back(server, chat):
    tools = [openai.pydantic_function_tool(Forecast)]
    with chat.stream(messages=WEATHER, tools=tools, tool_choice="required", **GREEDY) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    first, *others = [piece for delta in deltas for piece in delta.tool_calls or []]

    assert (first.id, first.function.name) == (call.id, "Forecast")
    assert {(piece.id, piece.function.name) for piece in others} == {(None, None)}
    assert call.function.parsed_arguments == Forecast(city="Paris", unit="celsius")
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    messages = [*WEATHER, choice.message.model_dump(), result]
    prompt = server.reply("/chat_tokenize", {"messages": messages})["templated_text"]
    assert '{"name": "Forecast", "arguments": {"city": "Paris", "unit": "celsius"}}' in prompt
    assert "<|im_start|>user\nFunction result: It is 23 degrees in Paris." in prompt


def test_a_call_cut_short_ends_with_length(chat):
    for limit in ({"max_tokens": 16}, {"stop": "unit"}):
        request = {"messages": WEATHER, "tools": TOOLS, "tool_choice": "get_weather", **GREEDY}
        assert chat.create(**request, **limit).choices[0].finish_reason == "length"


def test_auto_may_answer_in_prose_or_call(chat):
    def answer(messages):
        return chat.create(messages=messages, tools=TOOLS[:1], max_tokens=40, **GREEDY).choices[0]

    prose = answer(CAPITAL).message
    assert ("Paris" in prose.content, prose.tool_calls) == (True, None)

    # So small a model calls a tool only after examples.
    messages = []
    for city in ("Rome", "Oslo", "Lima"):
        function = {"name": "get_weather", "arguments": {"city": city, "unit": "celsius"}}
        question = WEATHER[0]["content"].replace("Paris", city)
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "tool_calls": [{"function": function}]})
    choice = answer(messages + WEATHER)
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    Forecast.model_validate_json(choice.message.tool_calls[0].function.arguments)


def test_inference_client(server, capital):
    client = InferenceClient(base_url=server.url)
    request = {"messages": CAPITAL, "max_tokens": 12, "temperature": 0}
    chunks = client.chat_completion(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == capital["generated_text"]
    assert client.chat_completion(**request).choices[0].message.content == capital["generated_text"]

    schema = {"name": "forecast", "schema": SCHEMAS["get_weather"]}
    as_json = {"type": "json_schema", "json_schema": schema}
    (choice,) = client.chat_completion(WEATHER, response_format=as_json, seed=0).choices
    Forecast.model_validate_json(choice.message.content)


def test_async_inference_client(server, capital):
    async def ask():
        async with AsyncInferenceClient(base_url=f"{server.url}/v1") as client:
            whole = await client.chat_completion(CAPITAL, max_tokens=12, temperature=0)
            chunks = await client.chat_completion(
                WEATHER, tools=TOOLS[:1], tool_choice="required", seed=0, stream=True
            )
            return whole, [chunk.choices[0].delta async for chunk in chunks]

    whole, deltas = asyncio.run(ask())
    assert whole.choices[0].message.content == capital["generated_text"]
    pieces = [call.function.arguments for delta in deltas for call in delta.tool_calls or []]
    Forecast.model_validate_json("".join(pieces))


def test_text_generation_client(server, capital):
    client = text_generation.Client(server.url, timeout=TIMEOUT)
    (choice,) = client.chat(CAPITAL, max_tokens=12, temperature=0).choices
    assert choice.message.content == capital["generated_text"]

    (choice,) = client.chat(WEATHER, tools=TOOLS, tool_choice="get_weather", seed=0).choices
    Forecast.model_validate_json(choice.message.tool_calls[0]["function"]["arguments"])
