"""`/v1/responses`, under the `openai` package's strict types and with Codex's requests."""

import json

import openai
import pydantic
import pytest
from openai.types import ErrorObject
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent

from scripted import BLOCK_SIZE
from speakers import Speaker

CONTEXT = 8192
THOUGHT = "The file will say."
SHELL = {
    "type": "function",
    "name": "exec_command",
    "description": "Runs a command.",
    "strict": False,
    "parameters": {
        "type": "object",
        "properties": {"cmd": {"type": "string"}, "yield_time_ms": {"type": "number"}},
        "required": ["cmd"],
        "additionalProperties": False,
    },
}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)+/'},
}
HELPERS = {"type": "namespace", "name": "helpers", "description": "Other agents.", "tools": [SHELL]}
PATCH_TEXT = '*** Begin\n+print("é")\n'


@pytest.fixture(scope="module", params=["json_calls", "tagged_calls"])
def model(request):
    # The dialect has no effect on this API.
    with Speaker(request.param, dialect="tgi", context=CONTEXT) as model:
        yield model


@pytest.fixture
def responses(model):
    with model.connect(openai.OpenAI, "/v1") as client:
        yield client.responses


def three_calls(model):
    return (
        model.call("exec_command", cmd="ls", yield_time_ms=50)
        + model.call("apply_patch", input=PATCH_TEXT)
        + model.call("helpers__exec_command", cmd="pwd")
    )


def without_ids(response):
    varying = {"id", "call_id", "parsed_arguments"}
    return [item.model_dump(exclude=varying, exclude_none=True) for item in response.output]


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{len(texts[0])}", "role": role, "content": parts}


def test_every_kind_of_item_is_the_same_whole_and_streamed(model, responses):
    model.answer("Let me see." + three_calls(model), thought=THOUGHT)
    request = {"model": "any", "input": "Fix it.", "tools": [SHELL, PATCH, HELPERS]}
    whole = responses.create(**request)
    thought, _, shell, patch, helper = whole.output
    assert (thought.content[0].text, whole.output_text) == (THOUGHT, "Let me see.")
    assert json.loads(shell.arguments) == {"cmd": "ls", "yield_time_ms": 50}
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH_TEXT)
    assert (helper.namespace, helper.name) == ("helpers", "exec_command")
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens

    with responses.stream(**request) as stream:
        events = list(stream)
        assert without_ids(stream.get_final_response()) == without_ids(whole)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    joined = [""] * len(whole.output)
    for event in events:
        if event.type.endswith(".delta"):
            joined[event.output_index] += event.delta
    assert joined == [THOUGHT, "Let me see.", shell.arguments, PATCH_TEXT, helper.arguments]


def test_an_answer_is_parsed_into_its_format(model, responses):
    class Person(pydantic.BaseModel):
        name: str

    model.answer('{"name": "Kari"}', thought="No {JSON} here.")
    response = responses.parse(model="any", input="Who?", text_format=Person, tools=[SHELL])
    assert response.output_parsed == Person(name="Kari")


def test_an_answer_that_is_cut_short_is_incomplete(model, responses):
    model.answer(model.call("exec_command", cmd="x" * 100))
    request = {"model": "any", "input": "Go.", "tools": [SHELL], "max_output_tokens": 60}
    *_, last = responses.create(**request, stream=True)
    assert last.type == "response.incomplete"
    for response in (responses.create(**request), last.response):
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.status == response.output[-1].status == "incomplete"


def test_codex_finishes_a_turn_from_the_prefix_cache(model, responses):
    history = [
        message("developer", "Skills: none.", "The sandbox is read-only."),
        message("user", "<environment_context>bash</environment_context>"),
        message("user", "Fix the typo."),
    ]

    def take_turn():
        *_, last = responses.create(
            model="any",
            instructions="You are a coding agent. " * 50,
            input=history,
            tools=[SHELL, PATCH, HELPERS, {"type": "web_search", "external_web_access": False}],
            tool_choice="auto",
            parallel_tool_calls=True,
            reasoning={"effort": "medium", "summary": "auto"},
            include=["reasoning.encrypted_content"],
            text={"verbosity": "low"},
            prompt_cache_key="thread",
            store=False,
            stream=True,
            extra_body={"client_metadata": {"turn_id": str(len(history))}},
        )
        assert last.type == "response.completed"
        return last.response

    model.answer(three_calls(model), "Fixed.", thought=THOUGHT)
    first = take_turn()
    history += [item.to_dict() for item in first.output]
    for call in first.output[1:]:
        output = f"{call.name} has run."
        history.append({"type": f"{call.type}_output", "call_id": call.call_id, "output": output})
    history += [message("developer", "The sandbox is writable."), message("user", "Go on.")]
    second = take_turn()

    assert second.output_text == "Fixed."
    added = model.prompts[1].removeprefix(model.prompts[0])
    assert added.removeprefix("<think>").startswith(f"{THOUGHT}</think>{three_calls(model)}")
    assert added.count(" has run.") == 3 and "The sandbox is writable." in added
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - BLOCK_SIZE


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", None),
        ({"input": "x" * CONTEXT}, "input", "context_length_exceeded"),
        ({"temperature": -1}, "temperature", None),
    ],
)
def test_a_refusal_is_an_error_object(responses, fields, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(**{"model": "any", "input": "Hello.", **fields})
    error = ErrorObject.model_validate(refusal.value.body, strict=True)
    assert (error.type, error.param, error.code) == ("invalid_request_error", param, code)


def test_a_failure_of_the_model_is_an_error_whole_or_streamed(model, responses):
    model.say("This script has no end")
    with pytest.raises(openai.InternalServerError, match="did not stop"):
        responses.create(model="any", input="Hello.")
    request = {"model": "any", "input": "Hello.", "stream": True}
    with pytest.raises(openai.APIError, match="did not stop"):
        list(responses.create(**request))
    # The package raises at the first of these two events, so it checks neither.
    *_, error, failed = model.client.events("/v1/responses", request)
    assert "did not stop" in ResponseErrorEvent.model_validate(error).message
    assert "did not stop" in ResponseFailedEvent.model_validate(failed).response.error.message
