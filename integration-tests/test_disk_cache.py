"""After a restart or a crash, a long prompt resumes from the disk and gets a cold run's bits."""

import os
import random
import signal
import stat

import pytest
from transformers import AutoModelForCausalLM

from harness import Launch, wait_until
from random_adapters import save_random_adapter
from random_models import save_random_model
from released_layouts import add_mtp_layer
from tokenizer_files import byte_level, write_files

BLOCK = 32
PROMPT = random.Random(0).choices(range(100, 400), k=12 * BLOCK + 7)
exhaustive = pytest.mark.exhaustive


def save_model(directory, case, **changes):
    tokenizer = byte_level()
    size = len(tokenizer["model"]["vocab"]) + len(tokenizer["added_tokens"])
    save_random_model(directory, case, vocab_size=size, max_position_embeddings=1024, **changes)
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    return write_files(directory, {"tokenizer.json": tokenizer, "tokenizer_config.json": config})


def complete(client, **fields):
    """The answer with its log-probabilities, and how many tokens were cached."""
    body = {"prompt": PROMPT, "max_tokens": 8, "seed": 0, "logprobs": 3, **fields}
    reply = client.reply("/v1/completions", body)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def stop(launch):
    launch.process.terminate()
    launch.finish(0)


@pytest.mark.parametrize(
    ("case", "changes", "flags"),
    [
        ("qwen35", {}, []),
        pytest.param("gemma3", {"sliding_window": 40}, [], marks=exhaustive),
        pytest.param("mistral-window", {"sliding_window": 40}, [], marks=exhaustive),
        pytest.param("lfm2", {}, [], marks=exhaustive),
        pytest.param("llama", {}, ["--kv-cache-dtype", "int8"], marks=exhaustive),
        pytest.param("llama", {}, ["--model-impl", "transformers"], marks=exhaustive),
    ],
)
def test_a_prompt_resumes_after_a_restart_and_a_crash(tmp_path, case, changes, flags):
    model, folder = save_model(tmp_path / "model", case, **changes), tmp_path / "prefixes"
    flags = [*flags, "--threads", 1, "--prefix-cache-dir", folder]
    with Launch(model, *flags) as launch:
        cold, cached = complete(launch.client())
        stop(launch)
    assert cached == 0
    assert stat.S_IMODE((folder / "shardline-prefixes").stat().st_mode) == 0o700

    with Launch(model, *flags) as launch:
        client = launch.client()
        assert complete(client) == (cold, 12 * BLOCK)
        os.kill(*launch.shards(), signal.SIGKILL)
        wait_until(lambda: client.metric("shardline_recoveries") > 0)
        assert complete(client) == (cold, 12 * BLOCK)

        assert client.metric("shardline_disk_cache_lookups", outcome="hit") == 2
        assert client.metric("shardline_disk_cache_hit_tokens") == 2 * 12 * BLOCK
        assert client.metric("shardline_disk_cache_bytes", direction="read") > 0
        assert client.metric("shardline_disk_cache_bytes", direction="written") == 0


@exhaustive
def test_a_file_that_one_of_two_shards_cannot_load_is_a_miss_for_both(tmp_path):
    model, folder = save_model(tmp_path / "model", "llama"), tmp_path / "prefixes"
    flags = ["--num-shard", 2, "--threads", 1, "--prefix-cache-dir", folder]
    with Launch(model, *flags) as launch:
        cold, _ = complete(launch.client())
        stop(launch)
    files = sorted(folder.glob("*/*.cache"), key=lambda file: file.stat().st_mtime_ns)
    assert len(files) == 2 * 12
    # The oldest file is one shard's part of the last block.
    files[0].write_bytes(files[1].read_bytes())

    with Launch(model, *flags) as launch:
        assert complete(launch.client()) == (cold, 11 * BLOCK)
        launch.wait_for("wrong checksum")


@exhaustive
def test_an_adapter_resumes_from_its_own_files_beside_an_mtp_head(tmp_path):
    model, adapter = save_model(tmp_path / "model", "glm4-moe"), tmp_path / "adapter"
    base = AutoModelForCausalLM.from_pretrained(model)
    save_random_adapter(base, adapter, target_modules=["k_proj"])
    add_mtp_layer(model)
    flags = ["--lora-adapters", f"poet={adapter}", "--prefix-cache-dir", tmp_path / "prefixes"]
    flags += ["--always-draft"]
    with Launch(model, *flags, "--threads", 1) as launch:
        cold, _ = complete(launch.client(), model="poet")
        launch.wait_for("MTP head")
        stop(launch)

    with Launch(model, *flags, "--threads", 1) as launch:
        of_base, cached = complete(launch.client())
        assert cached == 0
        assert of_base != cold
        client = launch.client()
        with client.expecting_drafts("shardline_proposer_tokens", kind="drafted"):
            assert complete(client, model="poet") == (cold, 12 * BLOCK)


@exhaustive
@pytest.mark.parametrize("has_draft_model", [False, True])
def test_a_prompt_that_resumes_gets_drafts(tmp_path, has_draft_model):
    model = save_model(tmp_path / "model", "lfm2")
    flags = ["--threads", 1, "--prefix-cache-dir", tmp_path / "prefixes"]
    flags += ["--speculate", 3, "--always-draft"]
    counter, labels = "shardline_guessed_tokens", {}
    if has_draft_model:
        flags += ["--draft-model", save_model(tmp_path / "draft", "llama")]
        counter, labels = "shardline_proposer_tokens", {"kind": "drafted"}
    # An answer of two distinct tokens soon repeats itself.
    fields = {"max_tokens": 20, "temperature": 1, "logit_bias": {200: 100, 201: 100}}
    with Launch(model, "--threads", 1) as launch:
        plain, _ = complete(launch.client(), **fields)

    for cached in (0, 12 * BLOCK):
        with Launch(model, *flags) as launch:
            client = launch.client()
            with client.expecting_drafts(counter, **labels):
                assert complete(client, **fields) == (plain, cached)
            stop(launch)
