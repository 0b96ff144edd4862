"""Puts one template behind the router, and compares the router's replies with the oracle's."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from corpus.cases import HISTORIES, THOUGHT, TURNS, Turn, said
from corpus.oracle import MARKER, Oracle
from scripted import ScriptedModel

CHAT = "/v1/chat/completions"


class Outcome(NamedTuple):
    """`fault` is None if the case has passed. `detail` is the script or the prompt."""

    case: str
    markers: str
    fault: str | None
    detail: str


class ReplyError(Exception):
    """The router answered with an error, or with something that is no reply."""


def check(source):
    """Returns no outcomes for a template with which transformers cannot render a chat."""
    oracle = Oracle(source)
    if not oracle.is_chat:
        return []
    scripts = oracle.scripts()
    # The token that ends a turn is special in every real vocabulary.
    ends = sorted({MARKER.findall(script.text)[-1] for script in scripts.values()})
    outcomes = []
    for markers, special in [("special", oracle.markers(scripts)), ("plain", ends)]:
        with ScriptedModel(source, "--api-dialect", "openai", special=special) as model:
            faults = turn_faults(model, scripts, oracle.tools)
            outcomes += [
                Outcome(name, markers, faults[name], scripts[name].text) for name in faults
            ]
            for name, messages in HISTORIES.items():
                outcomes.append(Outcome(name, markers, *history_fault(model, messages, oracle)))
    return outcomes


def turn_faults(model, scripts, tools):
    """Has the model say every script: whole in long tokens, then streamed in random ones."""

    def script_for(prompt):
        question = re.search(r"Question \((.*?)\)", prompt)
        assert question, "the prompt lacks the question"
        return scripts[question[1]].text

    def ask(name, read):
        body = {"messages": [said("user", f"Question ({name})")], "tools": tools}
        try:
            return read(model.client, body | {"chat_template_kwargs": scripts[name].variables})
        except ReplyError as error:
            return error

    with ThreadPoolExecutor(len(scripts)) as pool:
        model.say(script_for)
        whole = list(pool.map(lambda name: ask(name, read_whole), scripts))
        model.say(script_for, seed=0)
        streamed = list(pool.map(lambda name: ask(name, read_stream), scripts))
    replies = zip(scripts, whole, streamed, strict=True)
    return {name: turn_fault(TURNS[name], *both) for name, *both in replies}


def turn_fault(expected, whole, streamed):
    if isinstance(whole, ReplyError):
        return str(whole)
    # The space around a thought or a text is the template's.
    found = whole._replace(thought=whole.thought.strip(), text=whole.text.strip())
    for part, wanted, got in zip(Turn._fields, expected, found, strict=True):
        # As JSON, `true` differs from 1.
        if json.dumps(wanted, sort_keys=True) != json.dumps(got, sort_keys=True):
            return f"wrong {part} in {found}"
    if streamed != whole:
        return f"the stream differs: {streamed}"
    return None


def post(client, route, body):
    response = client.post(route, body)
    if response.status_code != 200:
        raise ReplyError(f"{response.status_code} {error_message(response.json())}")
    return response


def error_message(body):
    return body["error"]["message"] if isinstance(body["error"], dict) else body["error"]


def read_whole(client, body):
    (choice,) = post(client, CHAT, body).json()["choices"]
    return join([choice["message"]], choice["finish_reason"])


def read_stream(client, body):
    lines = post(client, CHAT, body | {"stream": True}).content.splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    if "error" in chunks[-1]:
        raise ReplyError(error_message(chunks[-1]))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return join([choice["delta"] for choice in choices], choices[-1]["finish_reason"])


def join(deltas, finish_reason):
    """The turn that a message, or a stream's deltas, add up to."""
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls") or []):
        if call.get("id"):
            calls.append([call["function"]["name"], ""])
        calls[-1][1] += call["function"].get("arguments") or ""
    if finish_reason != ("tool_calls" if calls else "stop"):
        raise ReplyError(f"finish_reason is {finish_reason} with the calls {calls}")
    thought, text = (
        "".join(delta.get(field) or "" for delta in deltas)
        for field in ("reasoning_content", "content")
    )
    try:
        return Turn(thought, text, tuple((name, json.loads(given)) for name, given in calls))
    except ValueError:
        raise ReplyError(f"the arguments are not JSON in {calls}") from None


def history_fault(model, messages, oracle):
    """Returns the fault, if any, and the prompt."""
    body = {"messages": messages, "tools": oracle.tools}
    try:
        prompt = post(model.client, "/chat_tokenize", body).json()["templated_text"]
    except ReplyError as error:
        return str(error), ""
    wanted = re.findall(r"\b[A-Z][a-z]+\d\b", json.dumps(messages))
    if any("reasoning_content" in message for message in messages):
        wanted += [THOUGHT] * oracle.keeps_thought_of_call()
    missing = [word for word in wanted if word not in prompt]
    return (f"the prompt lacks {missing}" if missing else None), prompt
