"""The public surface as it is now, in the lines of a release's `surface.txt`."""

import json
import re
import subprocess

import typer
from typer.testing import CliRunner

from harness import program
from text_generation_server import cli

RUST_PROGRAMS = ["text-generation-launcher", "text-generation-router", "text-generation-benchmark"]

# These ask for every optional part of a reply.
GENERATE = {
    "inputs": "Hello there",
    "parameters": {"max_new_tokens": 2, "details": True, "top_n_tokens": 2},
}
CHAT = {
    "messages": [{"role": "user", "content": "Hello there"}],
    "max_tokens": 2,
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 2,
}
BODIES = {
    "/": GENERATE,
    "/chat_tokenize": CHAT,
    "/generate": GENERATE,
    "/generate_stream": GENERATE,
    "/invocations": GENERATE,
    "/tokenize": GENERATE,
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hello there", "max_tokens": 2, "temperature": 0, "logprobs": 2},
    "/vertex": {"instances": [GENERATE]},
}

JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}


def of_commands():
    """`PROGRAM [SUBCOMMAND] --flag` and `PROGRAM [SUBCOMMAND] $VARIABLE`."""
    for name in RUST_PROGRAMS:
        text = subprocess.check_output([program(name), "--help"], text=True)
        # A description may mention a flag that is gone, but is indented further.
        flags = re.findall(r"^(?:  -\w, | {6})(--[\w-]+)", text, re.MULTILINE)
        yield from (f"{name} {flag}" for flag in flags)
        yield from (f"{name} ${variable}" for variable in re.findall(r"\[env: (\w+)", text))
    for name, command in typer.main.get_command(cli.app).commands.items():
        for option in command.get_params(typer.Context(command)):
            variables = [f"${option.envvar}"] if option.envvar else []
            for word in (*option.opts, *option.secondary_opts, *variables):
                yield f"text-generation-server {name} {word}"


def of_inspect(checkpoint):
    """`inspect.FIELD: TYPE`."""
    result = CliRunner().invoke(cli.app, ["inspect", str(checkpoint), "--json"])
    assert result.exit_code == 0, result.output
    return fields("inspect", json.loads(result.stdout))


def of_server(client, routes):
    """`route METHOD PATH` for each of `routes` that works, `reply ...` and `metric NAME TYPE`."""
    for method, path in routes:
        if method == "GET":
            responses = [client.get(path)]
        elif method == "POST":
            responses = [client.post(path, BODIES.get(path, {})), client.post(path, {})]
        else:
            continue
        # A route without a body here can only show that it is there, by refusing an empty one.
        if responses[0].status_code == (200 if method == "GET" or path in BODIES else 422):
            yield f"route {method} {path}"
        for response in responses:
            if response.headers.get("content-type") == "application/json":
                yield from fields(f"reply {path} {response.status_code} ", response.json())
    metrics = re.findall(r"^# TYPE (.+)", client.get("/metrics").text, re.MULTILINE)
    yield from (f"metric {name_and_type}" for name_and_type in metrics)


def fields(path, value):
    """`PATH: TYPE` for each value within a JSON value, as in `.choices[].index: number`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    else:
        yield f"{path}: {JSON_TYPES[type(value)]}"
