"""The requests of the soak: valid ones of every kind, and malformed ones with their statuses."""

import json
import random
from dataclasses import dataclass
from typing import Any

_WORDS = (
    "the keeper of a lighthouse kept his diary about weather and passing ships while birds rested "
    "on its rail in winter one boat came each month with oil flour letters 12 7 café naïve 灯台"
)
_NUM_OPENINGS = 4
_OPENING_WORDS = 60
_POINT = {"properties": {"x": {"type": "integer"}}, "required": ["x"], "type": "object"}
_NATIVE_OPTIONS: list[dict[str, Any]] = [
    {},
    {"do_sample": True, "top_n_tokens": 3},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2},
    {"top_k": 20, "typical_p": 0.9, "watermark": True},
    {"stop": [" the", "."], "frequency_penalty": 1},
    {"grammar": {"type": "regex", "value": "[a-z ]{3,30}[.]"}},
    {"grammar": {"type": "json", "value": _POINT}, "do_sample": True},
]
_OPENAI_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.8, "presence_penalty": 1, "stop": " a"},
    {"logit_bias": {"28": 5}},
]


@dataclass(frozen=True)
class Case:
    route: str
    body: bytes
    status: int = 200
    content_type: str = "application/json"


def valid_cases(count: int, rng: random.Random) -> list[Case]:
    """Prompts begin with some part of a few openings, so shared prefixes end at any position."""
    words = _WORDS.split()
    openings = [rng.choices(words, k=_OPENING_WORDS) for _ in range(_NUM_OPENINGS)]

    def case() -> Case:
        opening = rng.choice(openings)[: rng.randint(0, _OPENING_WORDS)]
        prompt = " ".join(opening + rng.choices(words, k=2))
        length, seed, stream = rng.randint(1, 12), rng.getrandbits(32), rng.random() < 0.5
        if rng.random() < 0.6:
            parameters = {"max_new_tokens": length, "seed": seed, "details": True}
            body = {"inputs": prompt, "parameters": parameters | rng.choice(_NATIVE_OPTIONS)}
            return json_case("/generate_stream" if stream else "/generate", body)
        options = {"max_tokens": length, "seed": seed, "stream": stream}
        options |= rng.choice(_OPENAI_OPTIONS)
        if rng.random() < 0.5:
            return json_case("/v1/completions", {"prompt": prompt, "logprobs": 2, **options})
        messages = [{"role": "user", "content": prompt}]
        return json_case(
            "/v1/chat/completions", {"messages": messages, "logprobs": True, **options}
        )

    return [case() for _ in range(count)]


def malformed_cases() -> list[Case]:
    def native(**parameters: Any) -> Case:
        return json_case("/generate", {"inputs": "a", "parameters": parameters}, 422)

    return [
        Case("/generate", b'{"inputs": "unfinished', 400),
        Case("/generate", b"\xff\xfe\x00", 400),
        Case("/generate", b'{"inputs": "a"}', 415, "text/plain"),
        json_case("/generate", {"inputs": 7}, 422),
        json_case("/generate", {"inputs": ""}, 422),
        json_case("/generate", {"inputs": "word " * 5000}, 422),
        native(temperature=-1),
        native(max_new_tokens=0),
        native(stop=list("abcdefgh")),
        native(grammar={"type": "regex", "value": "(unclosed"}),
        native(grammar={"type": "json", "value": {"type": "no such type"}}),
        json_case("/v1/completions", {"prompt": [10**9]}, 422),
        json_case("/v1/chat/completions", {"messages": []}, 422),
        json_case("/no/such/route", {}, 404),
    ]


def json_case(route: str, body: dict[str, Any], status: int = 200) -> Case:
    return Case(route, json.dumps(body, separators=(",", ":")).encode(), status)
