"""A model that llama.cpp quantized and split is served with nothing but its GGUF files."""

import numpy as np
import pytest
from safetensors import safe_open

from expected import MAX_MEAN_DEFAULT_ERROR
from harness import FIXTURES, Launch, token_ids

FOLDER, TAG = FIXTURES / "gguf", "q4-k-m"
MAX_ERROR = 0.004


class Expected:
    def __init__(self):
        with safe_open(FOLDER / f"llama-{TAG}.expected.safetensors", "numpy") as file:
            self.prompt, logits = file.metadata()["prompt"], file.get_tensor("logits")
            self.input_ids = file.get_tensor("input_ids").tolist()
            self.greedy_ids = file.get_tensor("greedy_ids").tolist()
        self.logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def ask(self, client):
        options = {"max_new_tokens": len(self.greedy_ids), "decoder_input_details": True}
        return client.generate(self.prompt, **options)["details"]

    def errors(self, details):
        assert token_ids(details["prefill"]) == self.input_ids
        scored = enumerate([*details["prefill"][1:], details["tokens"][0]])
        return [abs(token["logprob"] - self.logprobs[row, token["id"]]) for row, token in scored]


@pytest.mark.parametrize("shards", [1, 2])
def test_k_quants_give_the_logprobs_of_their_dequantized_weights(shards):
    expected, flags = Expected(), ["--dtype", "float32", "--quantize", "gguf"]
    with Launch(f"{FOLDER}:{TAG}", *flags, "--num-shard", shards) as launch:
        details = expected.ask(launch.client())
    assert token_ids(details["tokens"]) == expected.greedy_ids
    assert max(expected.errors(details)) <= MAX_ERROR


def test_the_default_path_stays_close_and_chats_with_the_files_template(backend):
    expected, messages = Expected(), [{"role": "user", "content": "Hello"}]
    with Launch(FOLDER / f"llama-{TAG}-00001-of-00003.gguf", backend=backend) as launch:
        client = launch.client()
        assert np.mean(expected.errors(expected.ask(client))) < MAX_MEAN_DEFAULT_ERROR
        chat = client.reply("/chat_tokenize", {"messages": messages})
    assert chat["templated_text"] == "user: Hello\nassistant:"
