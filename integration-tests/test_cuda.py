"""`--backend cuda` through the launcher: on the GPU, or else in Triton's interpreter.

The interpreter takes seconds for a token, so each format gets one launch of its smallest fixture.
"""

import numpy as np
import pytest
import torch

from expected import MAX_FLOAT32_ERROR, MAX_MEAN_DEFAULT_ERROR, Expected
from harness import FIXTURES, Launch, has_gpu, token_ids

pytestmark = pytest.mark.cuda

NEW_TOKENS = 2
FLAGS = ["--matrix-kernel", "triton", "--attention-kernel", "triton", "--dtype", "float32"]
MODEL_IDS = {"gguf/llama-q4-k-m": "gguf:q4-k-m"}
MAX_ERRORS = MAX_FLOAT32_ERROR | {"gguf": 0.004, "floats": 0.004}


def test_the_default_flags_capture_graphs_and_generate():
    """The GPU kit runs this by itself, as its smoke test."""
    checkpoint = "exl2/llama-exl2"
    expected = Expected(checkpoint)
    with Launch(FIXTURES / checkpoint, backend="cuda") as launch:
        details = expected.ask(launch.client(), None if has_gpu() else NEW_TOKENS)

    assert "torch" not in launch.wait_for(r"Device +(.+)")[1]
    if has_gpu():
        log = "\n".join(launch.log)
        assert "Captured CUDA graphs" in log
        assert "without CUDA graphs" not in log
    # A graph computes the second token. Both lead their rivals by more than rounding could change.
    assert token_ids(details["tokens"])[:NEW_TOKENS] == expected.greedy_ids[:NEW_TOKENS]
    assert np.mean(expected.prompt_errors(details)) < MAX_MEAN_DEFAULT_ERROR
    assert np.mean(expected.generated_errors(details)) < MAX_MEAN_DEFAULT_ERROR


@pytest.mark.parametrize(
    ("checkpoint", "shards"),
    [
        ("gptq/gemma2-gptq", 1),
        ("awq/gpt-neox-awq", 1),
        ("exl2/gemma2-exl2", 1),
        ("exl2/gemma2-exl2", 2),
        ("gguf/llama-q4-k-m", 1),
        pytest.param("gguf/llama-q4-k-m", 2, marks=pytest.mark.exhaustive),
        ("floats/models/qwen3-moe-fp8", 1),
        ("floats/models/llama-nvfp4", 1),
    ],
)
def test_triton_gives_the_expected_tokens_and_logprobs(checkpoint, shards):
    if 0 < torch.cuda.device_count() < shards:
        pytest.skip(f"needs {shards} GPUs")
    expected = Expected(checkpoint)
    model_id = FIXTURES / MODEL_IDS.get(checkpoint, checkpoint)
    with Launch(model_id, *FLAGS, "--num-shard", shards, backend="cuda") as launch:
        details = expected.ask(launch.client(), NEW_TOKENS)

    # Plain torch would give the right answer too, and hide a kernel that it had replaced.
    kernels = launch.wait_for(r"Device +(.+)")[1]
    assert "triton for quantized matrices" in kernels
    assert "torch" not in kernels
    assert token_ids(details["tokens"]) == expected.greedy_ids[:NEW_TOKENS]
    error = np.max(expected.prompt_errors(details) + expected.generated_errors(details))
    assert error <= MAX_ERRORS[checkpoint.split("/")[0]]
