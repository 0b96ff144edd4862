"""A grammar lets a scripted model say a value exactly if `jsonschema` finds the value valid."""

import json
import random
from enum import Enum
from typing import Annotated, Any, Literal

import psutil
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field

from scripted import EOS, ScriptedModel


class Closed(BaseModel):
    """Says in its schema what the server assumes of an object that lists properties."""

    model_config = ConfigDict(extra="forbid")


class Size(Enum):
    SMALL = "petit/små"
    LARGE = "😀"


class Cat(Closed):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(Closed):
    kind: Literal["dog"]
    größe: Size
    weight: Annotated[float, Field(gt=0, lt=99.5)] | None = None


class Owner(Closed):
    name: Annotated[str, Field(pattern=r"^[A-ZÅ][a-zé]+$", max_length=5)]
    pets: Annotated[list[Annotated[Cat | Dog, Field(discriminator="kind")]], Field(max_length=2)]
    home: tuple[float, Annotated[int, Field(multiple_of=5)]]
    notes: dict[str, Any] = {}
    friend: "Owner | None" = None


KARI = {"name": "Kari", "pets": [{"kind": "cat", "lives": 3}], "home": [59.9, 10]}
DOG = {"kind": "dog", "größe": "petit/små", "weight": 0.25}
POINT = {"type": "object", "properties": {"x": {"minimum": -1.5}, "y": {"type": "integer"}}}

# Each schema comes with a valid value, from which the others are made.
CASES = {
    "pydantic": (
        Owner.model_json_schema(),
        {"name": "Åsé", "pets": [DOG], "home": [0, -5], "notes": {"a": [1]}, "friend": KARI},
    ),
    "merged": (
        {
            "$defs": {"point": POINT},
            "allOf": [{"$ref": "#/$defs/point"}, {"properties": {"x": {"exclusiveMaximum": 10}}}],
            "anyOf": [{"required": ["x", "y"]}, {"properties": {"a": {"const": [1, {"a": None}]}}}],
            "required": ["a"],
        },
        {"x": 9, "a": [1, {"a": None}]},
    ),
    "counted": (
        {
            "properties": {"a": {"enum": [1, "a", None]}, "x_1": {"maximum": 3}, "y": False},
            "patternProperties": {"^x": {"type": "number"}, "^[^x]*é": {"type": "string"}},
            "additionalProperties": {"type": ["array", "boolean"], "minItems": 1},
            "minProperties": 3,
            "maxProperties": 4,
        },
        {"a": None, "x_1": 3, "café": "a", "b": [True]},
    ),
}
KEYS = ["a", "x", "y", "é"]
VALUES = [None, True, 0, 1, -2, 9, 10, -1.5, 99.5, "", "a", "cat", "Émile", "Renée", "😀", [], {}]


def places(value):
    """Yields each container in `value` with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(value, rng):
    """A copy of `value` with one part replaced, removed or added."""
    value = json.loads(json.dumps(value))
    container, key = rng.choice(list(places(value)))
    match rng.choice(["replace", "replace", "remove", "add"]), container:
        case "replace", _:
            container[key] = rng.choice(VALUES)
        case "remove", _:
            del container[key]
        case "add", list():
            container.append(container[key])
        case "add", dict():
            container[rng.choice(KEYS)] = rng.choice(VALUES)
    return value


def spell(value, rng):
    """JSON with its keys shuffled, and with or without escapes and spaces."""

    def shuffle(pairs):
        return dict(rng.sample(pairs, len(pairs)))

    value = json.loads(json.dumps(value), object_pairs_hook=shuffle)
    separators = rng.choice([(",", ":"), (", ", ": "), (" , ", " : ")])
    text = json.dumps(value, ensure_ascii=rng.random() < 0.5, separators=separators)
    return text.replace("/", rng.choice(["/", r"\/"]))


@pytest.fixture(scope="module")
def model():
    with ScriptedModel("") as model:
        yield model


def can_say(model, schema, text):
    model.say(text + EOS)
    parameters = {"grammar": {"type": "json", "value": schema}, "max_new_tokens": 1000}
    reply = model.client.post("/generate", {"inputs": "a", "parameters": parameters}).json()
    if "error" in reply:
        assert "the grammar forbids" in reply["error"]
        return False
    assert reply["generated_text"] == text
    return True


@pytest.mark.parametrize("name", CASES)
def test_the_grammar_agrees_with_a_validator(model, name):
    schema, example = CASES[name]
    rng = random.Random(0)
    verdicts = []
    for value in [example] * 4 + [mutate(example, rng) for _ in range(60)]:
        verdicts.append(Draft202012Validator(schema).is_valid(value))
        text = spell(value, rng)
        assert can_say(model, schema, text) == verdicts[-1], text
    assert min(verdicts.count(True), verdicts.count(False)) >= 10


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date-time", "1985-04-12T23:20:50.52Z", "1985-04-12T23:20:50"),
        ("date", "2024-02-29", "2024-04-31"),
        ("time", "23:59:60-08:00", "24:00:00Z"),
        ("duration", "P3Y6M4DT12H30M5S", "P1YT"),
        ("email", "kari.n+x@example.com", "kari..n@example.com"),
        ("hostname", "a-b.example.com", "a-.example.com"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::ffff:192.0.2.1", "2001::db8::1"),
        ("uuid", "f81d4fae-7dec-11d0-a765-00a0c91e6bf6", "f81d4fae-7dec-11d0-a765"),
        ("uri", "ldap://[2001:db8::7]/c=GB?objectClass?one", "//example.com/a"),
    ],
)
def test_a_format_is_enforced(model, name, valid, invalid):
    schema = {"type": "string", "format": name}
    assert can_say(model, schema, json.dumps(valid))
    assert not can_say(model, schema, json.dumps(invalid))


def test_a_keyword_that_is_dropped_is_logged_once_and_refused_if_strict():
    parameters = {"properties": {"secret": {"type": "string", "pattern": "^(?!secret)"}}}
    function = {"name": "keep_secret", "parameters": parameters}
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": function}],
    }
    with ScriptedModel("{% for message in messages %}{{ message.content }}{% endfor %}") as model:
        model.say(f"Hello{EOS}")
        for _ in range(2):
            model.client.reply("/v1/chat/completions", body)
        function["strict"] = True
        error = model.client.post("/v1/chat/completions", body).json()["error"]
        assert "keep_secret" in error and "look-around" in error
        model.router.wait_for("status=422")
        (warning,) = [line for line in model.router.log if "not strict" in line]
        assert "`pattern`" in warning and "secret" not in warning


def test_under_a_memory_limit_only_a_long_grammar_fails_and_it_is_not_called_invalid():
    with ScriptedModel("") as model:
        assert can_say(model, {"type": "null"}, "null")
        router = psutil.Process(model.router.process.pid)
        router.rlimit(psutil.RLIMIT_DATA, (router.memory_info().data + (128 << 20),) * 2)

        long = {"type": "json", "value": {"type": "array", "prefixItems": [True] * 20_000}}
        reply = model.client.post("/generate", {"inputs": "a", "parameters": {"grammar": long}})
        assert reply.json()["error_type"] == "generation"
        assert "raise the limits on memory" in reply.json()["error"]
        assert can_say(model, {"type": "integer"}, "1")
