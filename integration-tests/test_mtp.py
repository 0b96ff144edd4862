"""A checkpoint's MTP head drafts by default, its drafts are accepted, and no answer changes."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from harness import Launch
from mtp_models import make_the_head_predict, save_with_head
from random_adapters import save_random_adapter
from random_models import SIZES, save_random_model
from tokenizer_files import byte_level, write_files

BLOCK, EOS = 32, SIZES["eos_token_id"]
VOCAB_SIZE = Tokenizer.from_str(json.dumps(byte_level())).get_vocab_size()
TOKENIZER_FILES = {
    "tokenizer.json": byte_level(),
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
}
CASES = [
    pytest.param(("qwen35", 1), id="qwen35"),
    pytest.param(("qwen35-moe", 2), id="qwen35-moe-2-shards", marks=pytest.mark.exhaustive),
    pytest.param(("deepseek-v3", 1), id="deepseek-v3", marks=pytest.mark.exhaustive),
]


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    """The checkpoint, and the flags that load it with an adapter."""
    case, shards = request.param
    directory, adapter = map(tmp_path_factory.mktemp, ("model", "adapter"))
    base = save_with_head(directory, case, vocab_size=VOCAB_SIZE, max_position_embeddings=512)
    make_the_head_predict(directory, case)
    save_random_adapter(base, adapter, target_modules=["o_proj"])
    write_files(directory, TOKENIZER_FILES)
    return directory, "--lora-adapters", f"poet={adapter}", "--threads", 1, "--num-shard", shards


@pytest.fixture(scope="module")
def expected(model):
    with Launch(*model, "--speculate", 0) as launch:
        client = launch.client()
        answers = [answer(client, *request) for request in requests()]
        assert not [line for line in launch.log if "MTP" in line]
    return answers


def requests():
    """Routes and bodies. The prompts part from a shared prefix at and around block edges."""
    rng = random.Random(0)
    prefix = rng.choices(range(100, 400), k=3 * BLOCK + 1)
    extras = [{"temperature": 0}, {"temperature": 1}, {"echo": True}, {"model": "poet"}]
    for seed in range(12):
        prompt = prefix[: (2 + seed % 2) * BLOCK + seed % 3 - 1] + rng.choices(range(100, 400), k=9)
        body = {"prompt": prompt, "max_tokens": 150, "seed": seed, "logprobs": 2}
        body["logit_bias"] = {EOS: -100}  # The answers then outgrow the cache together.
        yield "/v1/completions", body | extras[seed // 3]
    parameters = {"max_new_tokens": 40, "details": True}
    parameters["grammar"] = {"type": "regex", "value": "[a-z ]{400}"}
    yield "/generate", {"inputs": "The work", "parameters": parameters}


def answer(client, route, body):
    reply = client.reply(route, body)
    return reply.get("choices", reply)


def test_the_head_drafts_by_default_and_changes_no_answer(model, expected):
    flags = ["--max-batch-total-tokens", 14 * BLOCK, "--max-batch-prefill-tokens", 50]
    with Launch(*model, *flags, "--always-draft") as launch, ThreadPoolExecutor(13) as pool:
        client = launch.client()
        launch.wait_for("MTP head")
        assert [answer(client, *request) for request in requests()] == expected
        kinds = ("drafted", "accepted")
        drafted, accepted = (client.metric("shardline_proposer_tokens", kind=it) for it in kinds)
        print(f"The head drafted {drafted} tokens, and {accepted} were accepted")
        assert accepted > 0
        assert client.metric("shardline_prefix_cache_hit_tokens") > 0

        with client.expecting_drafts("shardline_proposer_tokens", kind="accepted"):
            with launch.holding(len(expected)):
                crowd = [pool.submit(answer, client, *request) for request in requests()]
            assert [future.result() for future in crowd] == expected
        assert client.metric("shardline_preemptions") > 0


def test_drafts_that_follow_the_measured_times_change_no_answer(model, expected):
    with Launch(*model) as launch:
        client = launch.client()
        assert [answer(client, *request) for request in requests()] == expected


@pytest.mark.exhaustive
def test_a_draft_model_takes_the_heads_place(model, expected, tmp_path):
    save_random_model(tmp_path, "llama", vocab_size=VOCAB_SIZE)
    write_files(tmp_path, TOKENIZER_FILES)
    with Launch(*model, "--draft-model", tmp_path, "--always-draft") as launch:
        client = launch.client()
        with client.expecting_drafts("shardline_proposer_tokens", kind="drafted"):
            assert answer(client, *next(requests())) == expected[0]
        launch.wait_for("Drafts .* draft model")
        assert not [line for line in launch.log if "MTP" in line]
