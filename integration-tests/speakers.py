"""Scripted models for the templates in `syntaxes/`, which tests tell what to mean."""

import json
from functools import partial
from pathlib import Path

from scripted import ScriptedModel

KEY = "key-of-the-test"
END = "<|end|>"

# This is how the templates write JSON.
dumps = partial(json.dumps, ensure_ascii=False)


class Speaker(ScriptedModel):
    """The model of `syntaxes/NAME.jinja`, behind an API key. No EOS list has its `END`."""

    def __init__(self, name, *flags, dialect="openai", **options):
        self._has_tagged_calls = name == "tagged_calls"
        super().__init__(
            (Path(__file__).parent / "syntaxes" / f"{name}.jinja").read_text(),
            *("--api-dialect", dialect, "--api-key", KEY, *flags),
            special=["<|turn|>", END],
            added=["<think>", "</think>", "<call>", "</call>"],
            **options,
        )
        self.client = self.router.client(KEY)

    def call(self, name, **arguments):
        """A call, as this model writes it."""
        if not self._has_tagged_calls:
            return f"<call>{dumps({'name': name, 'arguments': arguments})}</call>"
        tags = "".join(
            f"<with={key}>{value if isinstance(value, str) else dumps(value)}</with>\n"
            for key, value in arguments.items()
        )
        return f"<call><use={name}>\n{tags}</use></call>"

    def answer(self, *turns, thought=""):
        """Says each of `turns` to one request, in rotation, after any thought that it may have."""

        def script(prompt):
            turn = turns[(len(self.prompts) - 1) % len(turns)] + END
            if prompt.endswith("<think>"):
                return f"{thought}</think>{turn}"
            if prompt.endswith("</think>") or not thought:
                return turn
            return f"<think>{thought}</think>{turn}"

        self.say(script)

    def connect(self, client_type, path=""):
        """An SDK's client that refuses any reply or event that does not fit the SDK's types."""
        return client_type(
            base_url=self.client.url + path,
            api_key=KEY,
            max_retries=0,
            _strict_response_validation=True,
        )
