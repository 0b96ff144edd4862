"""`make check-agents`: the examples of "Connect your tools", with a real model."""

import os

import pytest

from examples import EXAMPLES, logged_turns, run
from harness import Launch

RESULT = 'f"It is 17 degrees'


@pytest.fixture(scope="module")
def launch():
    with Launch(os.environ["AGENT_MODEL"], "--api-dialect", "openai") as launch:
        yield launch


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_client_calls_the_tool_and_answers_from_its_result(launch, name):
    url, since = launch.client().url, len(launch.log)
    # `print` returns None, so the tool's result is the same.
    printed = run(EXAMPLES[name].replace(RESULT, f'print("The tool ran.") or {RESULT}'), url)
    print(printed)
    _, ran, answer = printed.rpartition("The tool ran.")
    assert ran and "17" in answer

    (first_prompt, _), (_, cached), *_ = logged_turns(launch, since)
    assert cached > 0.75 * first_prompt
