"""Runs the Python examples of `docs/connect.md`, so that the page cannot drift."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness import TIMEOUT, wait_until

PAGE = Path(__file__).parents[1] / "docs" / "connect.md"
EXAMPLES = dict(re.findall(r"^## (.+)\n\n```python\n((?s:.*?))```", PAGE.read_text(), re.M))

# The examples get no other variables than these and the interpreter's, so none of them finds a
# key, a proxy or a collector of traces.
TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


def run(source, url, key="none"):
    """Returns what an example prints, with only its base URL and its key changed."""
    assert url.startswith("http://127.0.0.1:") and '"http://localhost:3000' in source
    source = source.replace("http://localhost:3000", url).replace('"none"', f'"{key}"')
    env = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=env | TELEMETRY_OFF,
        stdout=subprocess.PIPE,
        text=True,
        timeout=TIMEOUT,
        check=True,
    )
    return done.stdout


def logged_turns(server, since):
    """The prompt's tokens and the cached ones of each generation from line `since` of the log."""
    # The log is read on another thread. Once it shows a later request, it has all earlier ones.
    last = server.client().post("/tokenize", {}).headers["x-request-id"]
    wait_until(lambda: any(last in line for line in server.log))
    lines = (dict(re.findall(r"(\w+_tokens)=(\d+)", line)) for line in server.log[since:])
    turns = (line for line in lines if "cached_tokens" in line)
    return [(int(turn["prompt_tokens"]), int(turn["cached_tokens"])) for turn in turns]
