"""Real unquantized models from the Hub answer as they do in transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import SMOLLM2, Launch, token_ids

PROMPTS = [
    "The history of the printing press begins",
    "def fibonacci(n):\n    ",
    "Un café coûte 3 €. " * 12 + "In English, that means",
]
NEW_TOKENS = 24


@pytest.mark.parametrize("model_id", [SMOLLM2, "EleutherAI/pythia-160m"])
def test_float32_gives_the_greedy_tokens_of_transformers(model_id):
    with Launch(model_id, "--dtype", "float32") as launch:
        client = launch.client()
        answers = [
            client.generate(prompt, max_new_tokens=NEW_TOKENS, decoder_input_details=True)
            for prompt in PROMPTS
        ]

    tokenizer = AutoTokenizer.from_pretrained(model_id)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        prompt_ids = inputs.input_ids[0].tolist()
        output = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        new_ids = output[0, len(prompt_ids) :].tolist()

        assert token_ids(answer["details"]["prefill"]) == prompt_ids
        assert token_ids(answer["details"]["tokens"]) == new_ids
        assert answer["generated_text"] == tokenizer.decode(
            new_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
