"""Real unquantized models from the Hub answer as they do in transformers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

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
    with Launch(model_id, "--dtype", "float32") as launch, ThreadPoolExecutor() as pool:
        ask = partial(
            launch.client().generate, max_new_tokens=NEW_TOKENS, decoder_input_details=True
        )
        answers = list(pool.map(ask, PROMPTS))
    assert any("dense weights are slow on a CPU; --quantize" in line for line in launch.log)

    tokenizer = AutoTokenizer.from_pretrained(model_id)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        prompt_ids, new_ids = tokenizer.encode(prompt), token_ids(answer["details"]["tokens"])
        # One pass checks every step: each token must be the argmax after those before it.
        with torch.no_grad():
            logits = model(torch.tensor([prompt_ids + new_ids[:-1]])).logits[0]
        eos = model.generation_config.eos_token_id

        assert token_ids(answer["details"]["prefill"]) == prompt_ids
        assert new_ids == logits[len(prompt_ids) - 1 :].argmax(dim=1).tolist()
        assert len(new_ids) == (new_ids.index(eos) + 1 if eos in new_ids else NEW_TOKENS)
        assert len(new_ids) <= NEW_TOKENS
        assert answer["generated_text"] == tokenizer.decode(
            new_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
