"""A model that llama.cpp quantized and split is served with nothing but its GGUF files."""

import numpy as np
import pytest
from safetensors import safe_open

from harness import FIXTURES, Launch, token_ids

FOLDER, TAG = FIXTURES / "gguf", "q4-k-m"
MAX_ERROR = 0.004


@pytest.mark.parametrize("shards", [1, 2])
def test_k_quants_give_the_logprobs_of_their_dequantized_weights(shards):
    with safe_open(FOLDER / f"llama-{TAG}.expected.safetensors", "numpy") as file:
        prompt = file.metadata()["prompt"]
        input_ids, logits, greedy_ids = map(file.get_tensor, ("input_ids", "logits", "greedy_ids"))
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    flags = ["--dtype", "float32", "--quantize", "gguf", "--num-shard", str(shards)]
    with Launch(f"{FOLDER}:{TAG}", *flags) as launch:
        answer = launch.client().generate(
            prompt, max_new_tokens=len(greedy_ids), decoder_input_details=True
        )
    prefill, tokens = answer["details"]["prefill"], answer["details"]["tokens"]

    assert token_ids(prefill) == input_ids.tolist()
    assert token_ids(tokens) == greedy_ids.tolist()
    scored = enumerate([*prefill[1:], tokens[0]])
    errors = [abs(token["logprob"] - logprobs[row, token["id"]]) for row, token in scored]
    assert max(errors) <= MAX_ERROR
