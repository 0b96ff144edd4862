"""Recurrent states and sliding windows keep the promises of the KV cache, to the bit."""

import json
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from harness import Launch, wait_until
from random_adapters import save_random_adapter
from random_models import save_random_model
from tokenizer_files import CORPUS, byte_level, write_files

BLOCK, CLIENTS, CONTEXT = 32, 32, 2048
WORDS = "".join(CORPUS).split()
WINDOW = {"sliding_window": 40}
METHODS = ("prefill", "decode")
POOLS = ("kv_cache_blocks", "window_cache_blocks", "state_checkpoints")

# Like Qwen3.5's, this template opens the answer's thoughts, and leaves them out of later turns.
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}<|turn|>assistant\n{% if enable_thinking %}<think>\n\n{% endif %}"
)
OPENING = "<think>\n\n"

MODELS = [
    pytest.param(("qwen35", {}), id="qwen35"),
    pytest.param(("gemma3", WINDOW), id="gemma3"),
    *(
        pytest.param((case, changes), id=case, marks=pytest.mark.exhaustive)
        for case, changes in [
            ("lfm2", {}),
            ("gemma4", WINDOW),  # Some layers read the caches of others.
            ("gpt-oss", WINDOW),
            ("mistral-window", WINDOW),  # Every layer slides.
        ]
    ),
]


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = Tokenizer.from_str(json.dumps(byte_level()))
    tokenizer.add_special_tokens(["<|turn|>", "<|end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory, vocabulary):
    """The checkpoint, and the flags that load it with an adapter."""
    case, changes = request.param
    directory, adapter = map(tmp_path_factory.mktemp, ("model", "adapter"))
    sizes = {"vocab_size": vocabulary.get_vocab_size(), "max_position_embeddings": CONTEXT}
    base = save_random_model(directory, case, **sizes, **changes)
    save_random_adapter(base, adapter, target_modules=["q_proj"])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    files = {
        "tokenizer.json": vocabulary.to_str().encode(),
        "tokenizer_config.json": config,
        "generation_config.json": {"eos_token_id": vocabulary.token_to_id("<|end|>")},
    }
    return write_files(directory, files), "--lora-adapters", f"poet={adapter}", "--threads", 1


@pytest.fixture(scope="module")
def uncached(model):
    with Launch(*model, env={"PREFIX_CACHING": "0"}) as launch:
        yield launch.client()


@pytest.fixture(scope="module")
def roomy(model):
    with Launch(*model) as launch:
        yield launch.client()


@pytest.fixture(scope="module")
def two_words(vocabulary):
    """A bias after which an answer repeats itself often, and is tokenized as it was generated."""
    return {vocabulary.token_to_id(word): 20 for word in ("Ġthe", "Ġof")}


def text(first, count):
    return " ".join(WORDS[first : first + count])


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def whole_blocks(tokens):
    return tokens // BLOCK * BLOCK


def mixed_requests(two_words):
    """Routes and bodies. The prompts part from two shared prefixes at and around block edges."""
    rng = random.Random(0)
    prefixes = [rng.choices(range(100, 400), k=3 * BLOCK + 1) for _ in range(2)]
    for seed in range(CLIENTS):
        shared = rng.choice([1, 2, 3]) * BLOCK + rng.choice([-1, 0, 1])
        prompt = rng.choice(prefixes)[:shared] + rng.choices(range(100, 400), k=rng.randint(0, 20))
        body = {"prompt": prompt, "max_tokens": rng.randint(40, 100), "seed": seed, "logprobs": 2}
        if seed % 8 == 0:
            parameters = {"max_new_tokens": 70, "details": True, "seed": seed, "do_sample": True}
            parameters["grammar"] = {"type": "regex", "value": "[a-z ]{400}"}
            yield "/generate", {"inputs": text(0, 10 + seed // 8), "parameters": parameters}
        elif seed % 8 == 1:
            yield "/v1/completions", body | {"echo": True}
        elif seed % 4 == 2:
            yield "/v1/completions", body | {"logit_bias": two_words, "model": "poet"}
        else:
            yield "/v1/completions", body | {"logit_bias": two_words}


def answer(client, route, body):
    reply = client.reply(route, body)
    return reply.get("choices", reply)


def test_a_crowd_with_drafts_and_a_killed_shard_gets_its_solo_answers(model, uncached, two_words):
    requests = list(mixed_requests(two_words))
    solo = [answer(uncached, *request) for request in requests]
    flags = ["--max-batch-total-tokens", 14 * BLOCK, "--max-batch-prefill-tokens", 50]
    is_over = threading.Event()

    def keep_asking(index):
        count = 0
        while count == 0 or not is_over.is_set():
            assert answer(client, *requests[index]) == solo[index]
            count += 1
        return count

    def events():
        names = ["preemptions", "prefix_cache_hit_tokens"]
        counts = {name: client.metric(f"shardline_{name}") for name in names}
        for outcome in ("right", "wrong"):
            counts[outcome] = client.metric("shardline_guessed_tokens", outcome=outcome)
        return counts

    def wait_for_every_event():
        before = events()
        wait_until(
            lambda: (
                all(count > before[name] for name, count in events().items())
                or any(future.done() for future in clients)
            )
        )

    drafts = ["--speculate", 3, "--always-draft"]
    with Launch(*model, *flags, *drafts) as launch, ThreadPoolExecutor(CLIENTS) as pool:
        client = launch.client()
        clients = [pool.submit(keep_asking, index) for index in range(CLIENTS)]
        try:
            wait_for_every_event()
            os.kill(*launch.shards(), signal.SIGKILL)
            wait_until(lambda: client.metric("shardline_recoveries") > 0)
            wait_for_every_event()
        finally:
            is_over.set()
        print(f"{sum(future.result() for future in clients)} answers, with {events()}")
        assert all(events().values())
        lost_steps = (client.metric("tgi_batch_inference_failure", method=m) for m in METHODS)
        assert sum(lost_steps) > 0 and client.metric("shardline_recoveries") == 1
        wait_until(lambda: not any(client.metric(f"shardline_{p}", state="used") for p in POOLS))
        assert sum(client.metric(f"shardline_{pool}", state="cached") > 0 for pool in POOLS) == 2


def test_the_second_turn_computes_only_what_is_new(roomy, uncached, two_words):
    body = {"max_tokens": 150, "seed": 0, "temperature": 1, "logit_bias": two_words}
    messages = [{"role": "user", "content": text(100, 120)}]
    first = roomy.reply("/v1/chat/completions", body | {"messages": messages})
    messages += [first["choices"][0]["message"], {"role": "user", "content": "And then?"}]
    body |= {"messages": messages, "max_tokens": 8, "logprobs": True}

    second = roomy.reply("/v1/chat/completions", body)

    print(f"{first['usage']}, then {second['usage']}")
    # The answer's last token was sampled, but never computed.
    assert cached_tokens(second) == whole_blocks(first["usage"]["total_tokens"] - 1)
    assert second["choices"] == answer(uncached, "/v1/chat/completions", body)


def test_a_second_turn_without_the_thoughts_resumes_where_they_began(roomy, uncached, vocabulary):
    """The questions have every length within a block, so its edge falls on every token."""
    body = {"max_tokens": 40, "seed": 0, "chat_template_kwargs": {"enable_thinking": True}}
    for length in range(2 * BLOCK, 3 * BLOCK):
        messages = [{"role": "user", "content": str(length) + " of" * length}]
        first = roomy.reply("/v1/chat/completions", body | {"messages": messages})
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        again = body | {"messages": messages, "max_tokens": 2, "logprobs": True}

        second = roomy.reply("/v1/chat/completions", again)

        shared = first["usage"]["prompt_tokens"] - len(vocabulary.encode(OPENING))
        assert cached_tokens(second) == whole_blocks(shared)
        assert second["choices"] == answer(uncached, "/v1/chat/completions", again)


def test_a_shared_system_prompt_is_hardly_computed_again(roomy, uncached, vocabulary):
    """The prompts are plain text, so nothing marks the point where they will part."""
    system, recomputed = text(300, 500), []
    for question in (" Zero " + text(0, 100), " 1 " + text(50, 20), " ? " + text(70, 20)):
        before = roomy.metric("shardline_prefix_cache_hit_tokens")
        request = {"inputs": system + question, "max_new_tokens": 8, "top_n_tokens": 2}
        assert roomy.generate(**request) == uncached.generate(**request)
        hits = roomy.metric("shardline_prefix_cache_hit_tokens") - before
        recomputed.append(len(vocabulary.encode(system)) - hits)

    print(f"Of the system prompt's tokens, the requests computed {recomputed}")
    assert recomputed[0] > 1000
    assert 0 <= recomputed[1] <= 128
    assert 0 <= recomputed[2] < BLOCK
