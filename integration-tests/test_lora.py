"""Two adapters and their quantized base on two shards answer as in PEFT, also after a crash.

The one launch also extends the context, so every comparison checks the RoPE flags too.
"""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from checkpoint_files import copy_fixture, edit_json
from dequantized import load_into_transformers
from expected import MAX_FLOAT32_ERROR
from harness import Launch
from random_adapters import save_random_adapter
from text_generation_server.checkpoint import Checkpoint

ADAPTERS = {
    "poet": {"r": 8, "lora_alpha": 16},
    "coder": {"r": 3, "use_rslora": True, "target_modules": ["k_proj", "v_proj", "down_proj"]},
}
NAMES = ["tgi", *ADAPTERS]
CONTEXT, STRETCHED = 64, 128
PREFIX = list(range(100, 140))  # A whole block and a part of the next.
TOKENIZER_SIZE = 500


def stretch(model):
    """Fixes transformers' dynamic frequencies at those for the whole stretched context."""
    config = copy.deepcopy(model.config)
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    model.model.rotary_emb.inv_freq, _ = ROPE_INIT_FUNCTIONS["dynamic"](config, seq_len=STRETCHED)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = copy_fixture("qwen2-gptq", tmp_path_factory.mktemp("lora"))
    edit_json(directory / "config.json", max_position_embeddings=CONTEXT)
    return directory


@pytest.fixture(scope="module")
def models(directory):
    base = load_into_transformers(Checkpoint.open(str(directory)))
    stretch(base)
    return {"tgi": base} | {
        name: save_random_adapter(base, directory.parent / name, seed, **settings)
        for seed, (name, settings) in enumerate(ADAPTERS.items())
    }


@pytest.fixture(scope="module")
def launch(directory, models):
    flags = ["--lora-adapters", ",".join(f"{name}={directory.parent / name}" for name in ADAPTERS)]
    flags += ["--rope-scaling", "dynamic", "--rope-factor", 2, "--max-total-tokens", STRETCHED]
    flags += ["--max-batch-total-tokens", 3 * STRETCHED, "--num-shard", 2, "--dtype", "float32"]
    with Launch(directory, *flags) as launch:
        yield launch


def complete(client, name, prompt, count):
    body = {"model": name, "prompt": prompt, "max_tokens": count, "ignore_eos": True}
    return client.reply("/v1/completions", body | {"temperature": 0, "logprobs": 1})


@torch.no_grad()
def greedy_logprobs(model, prompt, count):
    ids, cache, logprobs = torch.tensor([prompt]), None, []
    for _ in range(count):
        output = model(ids, past_key_values=cache)
        logprob, ids = output.logits[:, -1:, :TOKENIZER_SIZE].log_softmax(dim=2).max(dim=2)
        cache = output.past_key_values
        logprobs.append(logprob.item())
    return logprobs


def assert_as_peft(answer, model, prompt, count):
    expected = pytest.approx(greedy_logprobs(model, prompt, count), abs=MAX_FLOAT32_ERROR["gptq"])
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == expected


def test_each_adapter_finds_only_its_own_prefix_in_the_cache(launch, models, directory):
    client = launch.client()
    listed = [model["id"] for model in client.get("/v1/models").json()["data"]]
    assert listed == [str(directory), *ADAPTERS]
    prompt = PREFIX[::-1]  # No other test has put this in the cache.
    for cached in (0, 32):
        answers = [complete(client, name, prompt, 4) for name in NAMES]
        assert [answer["model"] for answer in answers] == listed
        for name, answer in zip(NAMES, answers, strict=True):
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            assert_as_peft(answer, models[name], prompt, 4)


def test_a_mixed_batch_outlives_a_shard_and_preemption(launch, models):
    client, count = launch.client(), 80
    requests = [(name, [*PREFIX, last]) for last in (7, 8) for name in NAMES]
    with ThreadPoolExecutor(len(requests)) as pool:
        # Every request is open at the crash, so all resume together.
        with launch.holding(len(requests), then=signal.SIGKILL):
            answers = pool.map(lambda request: complete(client, *request, count), requests)
        for (name, prompt), answer in zip(requests, answers, strict=True):
            assert_as_peft(answer, models[name], prompt, count)
    assert client.metric("shardline_preemptions") > 0
