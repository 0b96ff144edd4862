"""Checkpoints written by each format's own tools give the answers that transformers computed.

`server/tests/models/test_fixture_answers.py` checks every fixture in-process, so a usual run
launches only one of each format and family.
"""

import numpy as np
import pytest

from expected import MAX_FLOAT32_ERROR, MAX_MEAN_DEFAULT_ERROR, Expected, every_checkpoint
from harness import FIXTURES, Launch, token_ids


def serve_once(checkpoint, expected, backend, *flags):
    with Launch(FIXTURES / checkpoint, *flags, backend=backend) as launch:
        return expected.ask(launch.client())


@pytest.mark.parametrize(
    "checkpoint",
    every_checkpoint(
        "exl2/qwen2-exl2", "gptq/gemma2-gptq", "awq/gpt-neox-awq", "compressed-tensors/llama-w4a16"
    ),
)
def test_float32_gives_the_expected_tokens_and_logprobs(checkpoint, backend, record_property):
    expected, quantization = Expected(checkpoint), checkpoint.split("/")[0]
    flags = ["--dtype", "float32", "--quantize", quantization]
    details = serve_once(checkpoint, expected, backend, *flags)

    assert token_ids(details["tokens"]) == expected.greedy_ids
    error = np.max(expected.prompt_errors(details) + expected.generated_errors(details))
    record_property("max_logprob_error", float(error))
    assert error <= MAX_FLOAT32_ERROR[quantization]


@pytest.mark.parametrize("checkpoint", every_checkpoint("exl2/qwen2-exl2"))
def test_the_default_path_stays_close(checkpoint, backend, record_property):
    expected = Expected(checkpoint)
    details = serve_once(checkpoint, expected, backend)

    # Judged apart, because likely tokens have small errors that would flatter the prompt's mean.
    prompt_error = np.mean(expected.prompt_errors(details))
    generated_error = np.mean(expected.generated_errors(details))
    record_property("mean_prompt_error", float(prompt_error))
    record_property("mean_generated_error", float(generated_error))
    assert prompt_error < MAX_MEAN_DEFAULT_ERROR
    assert generated_error < MAX_MEAN_DEFAULT_ERROR
