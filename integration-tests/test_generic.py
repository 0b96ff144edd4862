"""Models on the generic path, over HTTP, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import Launch, token_ids
from tiny_architectures import save_tiny_model
from tokenizer_files import CORPUS, byte_level, write_files

TOLERANCE = 0.002
NEW_TOKENS = 24
FLAGS = ["--dtype", "float32", "--max-batch-prefill-tokens", 23]
FLAGS += ["--speculate", 3, "--always-draft"]


def ask_together(launch, prompts):
    """Each prompt's streamed tokens, first beside the others, then alone from the prefix cache."""
    client = launch.client()

    def stream(prompt):
        return [event["token"] for event in client.stream(prompt, max_new_tokens=NEW_TOKENS)]

    with client.expecting_drafts(), ThreadPoolExecutor() as pool:
        together = list(pool.map(stream, prompts))
    with client.expecting_drafts():
        alone = list(map(stream, prompts))
    assert client.metric("shardline_prefix_cache_hit_tokens") > 0
    assert "the slower path" in launch.wait_for("Model  .*")[0]
    return together, alone


@torch.no_grad()
def assert_greedy(model, prompt_ids, tokens):
    new_ids = token_ids(tokens)
    logits = model(torch.tensor([prompt_ids + new_ids[:-1]])).logits[0, len(prompt_ids) - 1 :]
    logprobs, expected_ids = logits.log_softmax(dim=1).max(dim=1)
    assert new_ids == expected_ids.tolist()
    assert (torch.tensor([t["logprob"] for t in tokens]) - logprobs).abs().max() <= TOLERANCE


def test_an_moe_with_windows_batches_chunks_and_caches_prefixes(tmp_path):
    tokenizer = byte_level()
    sizes = {"vocab_size": len(tokenizer["model"]["vocab"]), "max_position_embeddings": 256}
    model = save_tiny_model(tmp_path, "cohere2_moe", **sizes)
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "generation_config.json": {"eos_token_id": []},
    }
    write_files(tmp_path, files)
    words = "".join(CORPUS).split()
    prompts = [" ".join(words[:count] * 2) for count in (1, 7, 12)]
    with Launch(tmp_path, *FLAGS) as launch:
        answers = ask_together(launch, prompts)
        launch.process.terminate()
        launch.finish(0)
    # transformers imports Triton, which complains at exit of any object that was not collected.
    assert not [line for line in launch.log if "leaked" in line]

    encode = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode
    for prompt, together, alone in zip(prompts, *answers, strict=True):
        assert len(together) == NEW_TOKENS
        assert_greedy(model, encode(prompt).ids, together)
        assert_greedy(model, encode(prompt).ids, alone)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model_id",
    ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"],
)
def test_a_real_model_through_transformers_code(model_id):
    prompts = ["The history of the printing press begins", "Un café coûte 3 €. " * 8]
    with Launch(model_id, *FLAGS, "--model-impl", "transformers") as launch:
        answers = ask_together(launch, prompts)
        assert launch.client().metric("tgi_request_skipped_tokens_sum") > 0  # Drafts were accepted.

    encode = AutoTokenizer.from_pretrained(model_id).encode
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    for prompt, together, alone in zip(prompts, *answers, strict=True):
        assert_greedy(model, encode(prompt), together)
        assert_greedy(model, encode(prompt), alone)
