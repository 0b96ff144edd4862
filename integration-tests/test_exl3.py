"""The checkpoints that exllamav3 wrote, over HTTP."""

import numpy as np
import pytest

from expected import MAX_FLOAT32_ERROR, MAX_MEAN_DEFAULT_ERROR, Expected
from harness import FIXTURES, Launch, token_ids


def ask(checkpoint, *flags):
    """The answer's tokens, the errors of its log-probabilities, and the log."""
    expected = Expected(checkpoint)
    with Launch(FIXTURES / checkpoint, *flags) as launch:
        details = expected.ask(launch.client())
    errors = expected.prompt_errors(details) + expected.generated_errors(details)
    return token_ids(details["tokens"]), errors, "\n".join(launch.log)


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        ("qwen3-exl3", 1),
        ("qwen2-exl3", 2),
        pytest.param("qwen3-exl3", 2, marks=pytest.mark.exhaustive),
        pytest.param("qwen2-exl3", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_float32_gives_the_expected_tokens_and_logprobs(name, shards):
    checkpoint = f"exl3/{name}"
    tokens, errors, _ = ask(checkpoint, "--dtype", "float32", "--num-shard", shards)
    assert tokens == Expected(checkpoint).greedy_ids
    assert np.max(errors) <= MAX_FLOAT32_ERROR["exl3"]


def test_the_default_path_stays_close_on_two_shards():
    _, errors, log = ask("exl3/qwen3-exl3", "--quantize", "exl3", "--num-shard", 2)
    assert np.mean(errors) < MAX_MEAN_DEFAULT_ERROR
    assert "exl3, " in log and "dequantiz" not in log
