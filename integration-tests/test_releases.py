"""What a release wrote still gives its answers, and all that it offered is still there."""

import json
from typing import NamedTuple

import pytest

import surface
from harness import FIXTURES, Launch

RELEASES = sorted(path for path in (FIXTURES / "released").iterdir() if path.is_dir())
MAX_ERROR = 0.001

# One line of each kind that was never true, and a line of no known kind.
NEVER_OFFERED = [
    "inspect.family: number",
    "metric tgi_queue_size counter",
    "reply /generate 200 .generated_texts: string",
    "reply /generate 422 .generated_text: string",
    "route GET /generate",
    "route POST /nowhere",
    "route PUT /generate",
    "text-generation-launcher $NO_SUCH_VARIABLE",
    "text-generation-launcher --model",
    "text-generation-server inspect --bits",
    "header /generate x-compute-type",
]


class Comparison(NamedTuple):
    released_logprobs: dict
    present_logprobs: dict
    released_surface: list
    present_surface: set


def echoed_logprobs(client, ids):
    body = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = client.reply("/v1/completions", body)["choices"]
    return choice["logprobs"]["token_logprobs"][1 : len(ids)]  # The first token has none.


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def comparison(request):
    """Serves each of a release's checkpoints once."""
    release = request.param
    released = json.loads((release / "logprobs.json").read_text())
    ids, lines = released.pop("ids"), (release / "surface.txt").read_text().splitlines()
    routes = [line.split()[1:] for line in lines + NEVER_OFFERED if line.startswith("route ")]
    logprobs, present = {}, set(surface.of_commands())
    for checkpoint in sorted(path for path in release.iterdir() if path.is_dir()):
        present.update(surface.of_inspect(checkpoint))
        with Launch(checkpoint, "--dtype", "float32") as launch:
            logprobs[checkpoint.name] = echoed_logprobs(launch.client(), ids)
            present.update(surface.of_server(launch.client(), routes))
    return Comparison(released, logprobs, lines, present)


def test_its_checkpoints_give_its_log_probabilities(comparison):
    assert comparison.released_logprobs
    assert comparison.present_logprobs == {
        name: pytest.approx(values, abs=MAX_ERROR)
        for name, values in comparison.released_logprobs.items()
    }


def test_every_line_of_its_surface_holds(comparison):
    assert comparison.released_surface
    assert set(comparison.released_surface) - comparison.present_surface == set()


def test_a_false_line_or_one_of_an_unknown_kind_would_not_hold(comparison):
    assert comparison.present_surface.isdisjoint(NEVER_OFFERED)
