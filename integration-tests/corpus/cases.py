"""The turns that each template's model says, and the histories that it is sent."""

import json
from typing import NamedTuple

THOUGHT = "Let me weigh this.\nIt needs care."
TEXT = "Sort them, so that a < b."


class Turn(NamedTuple):
    """What an assistant's turn means, in any syntax. A call is a name and its arguments."""

    thought: str = ""
    text: str = ""
    calls: tuple = ()


def tool(name, **properties):
    described = {key: {**schema, "description": key.title()} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    function = {"name": name, "description": "Does what it says.", "parameters": parameters}
    return {"type": "function", "function": function}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool(
        "plan_trip",
        city=STRING,
        notes=STRING,
        budget={"type": "number"},
        flexible={"type": "boolean"},
        stops={"type": "array", "items": STRING},
        hotel={
            "type": "object",
            "properties": {"area": STRING, "stars": INTEGER},
            "additionalProperties": False,
        },
    ),
    tool("get_weather", city=STRING, days=INTEGER),
    tool("get_time"),
]

TRIP = {
    "city": "Tromsø",
    "notes": "Pack boots.\n  Leave at 9 if wind < 20.",
    "budget": 1250.5,
    "flexible": True,
    "stops": ["Bodø", "Narvik"],
    "hotel": {"area": "harbour", "stars": 4},
}
QUOTED = "print(\"it's\", end='\\n')"
WEATHER = ("get_weather", {"city": "Bergen", "days": 3})

TURNS = {
    "text": Turn(text=TEXT),
    "a call": Turn(calls=(("plan_trip", TRIP),)),
    "a call with quotes": Turn(calls=(("plan_trip", {"city": "42", "notes": QUOTED}),)),
    "a call without arguments": Turn(calls=(("get_time", {}),)),
    "two calls": Turn(calls=(WEATHER, ("plan_trip", {"city": "Oslo"}))),
    "text, then a call": Turn(text=TEXT, calls=(WEATHER,)),
    "a thought, then text": Turn(thought=THOUGHT, text=TEXT),
    "a thought, then a call": Turn(thought=THOUGHT, calls=(WEATHER,)),
}


def said(role, content):
    return {"role": role, "content": content}


def calling(*cities, content=None, **fields):
    """An assistant's message with a call for each city, and then their results."""
    calls, results = [], []
    for number, city in enumerate(cities):
        call_id = f"call_Zq81xTnV4kPw0sLrB7eYh3M{number}"
        function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({**said("tool", f"Result{number}"), "tool_call_id": call_id})
    return [{**said("assistant", content), "tool_calls": calls, **fields}, *results]


# Each word that ends in a digit stands for a message, a call or a result, and must be rendered.
ASKED, ASKED_AGAIN = said("user", "Question0"), said("user", "Question1")
HISTORIES = {
    "a null call with a foreign id": [ASKED, *calling("City0")],
    "text with two calls": [ASKED, *calling("City0", "City1", content="Answer0")],
    "a thought before the last call": [ASKED, *calling("City0", reasoning_content=THOUGHT)],
    "a system turn": [said("system", "Rule0"), ASKED],
    "two user turns": [ASKED, ASKED_AGAIN],
    "a system turn in the middle": [
        *(said("system", "Rule0"), ASKED, said("assistant", "Answer0")),
        *(said("system", "Rule1"), ASKED_AGAIN),
    ],
    "a user turn after a result": [ASKED, *calling("City0"), ASKED_AGAIN],
}
