"""What transformers computed for each fixture checkpoint, and how far an answer is from it."""

import numpy as np
import pytest
from safetensors import safe_open
from tokenizers import Tokenizer

from harness import FIXTURES, token_ids

# EXL2's expected values come from weights rounded to fp16; the others' from exact ones.
MAX_FLOAT32_ERROR = {
    "exl2": 0.06,
    "gptq": 0.004,
    "awq": 0.004,
    "compressed-tensors": 0.004,
    "exl3": 0.002,
}
MAX_MEAN_DEFAULT_ERROR = 0.1

CHECKPOINTS = sorted(
    str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*/config.json")
)


def every_checkpoint(*usual):
    """Test parameters for all the fixtures. All but the `usual` ones are marked exhaustive."""
    assert set(usual) <= set(CHECKPOINTS)
    return [
        pytest.param(name, marks=() if name in usual else pytest.mark.exhaustive)
        for name in CHECKPOINTS
    ]


class Expected:
    def __init__(self, checkpoint):
        with safe_open(FIXTURES / f"{checkpoint}.expected.safetensors", "numpy") as file:
            self.prompt = file.metadata()["prompt"]
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        self.input_ids = tensors["input_ids"].tolist()
        self.greedy_ids = tensors["greedy_ids"].tolist()
        # Only the EXL2 fixtures have log-probabilities past the first generated token.
        self.greedy_logprobs = tensors.get("greedy_logprobs", [])

        # A head can have rows that the tokenizer lacks, and those are dropped before the softmax.
        known_logits = logits = tensors["logits"].astype(np.float64)
        if not checkpoint.startswith("gguf/"):  # A GGUF file has a token for every row.
            tokenizer = Tokenizer.from_file(str(FIXTURES / checkpoint / "tokenizer.json"))
            known_logits = logits[:, list(tokenizer.get_vocab().values())]
        self.logprobs = logits - np.logaddexp.reduce(known_logits, axis=1, keepdims=True)

    def ask(self, client, new_tokens=None):
        """Sends the prompt, and returns the `details` that the methods below compare."""
        return client.generate(
            self.prompt,
            max_new_tokens=new_tokens or len(self.greedy_ids),
            decoder_input_details=True,
            top_n_tokens=5,
        )["details"]

    def prompt_errors(self, details):
        assert token_ids(details["prefill"]) == self.input_ids
        first, *rest = details["prefill"]
        assert first["logprob"] is None
        return [abs(t["logprob"] - self.logprobs[i, t["id"]]) for i, t in enumerate(rest)]

    def generated_errors(self, details):
        """Covers the likeliest first tokens, then the output for as long as it is the expected."""
        first_choices = details["top_tokens"][0]
        assert len(first_choices) == 5
        firsts = [details["tokens"][0], *first_choices]
        errors = [abs(token["logprob"] - self.logprobs[-1, token["id"]]) for token in firsts]
        for token, greedy_id, logprob in zip(
            details["tokens"], self.greedy_ids, self.greedy_logprobs, strict=False
        ):
            if token["id"] != greedy_id:
                break
            errors.append(abs(token["logprob"] - logprob))
        return errors
