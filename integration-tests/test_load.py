"""A crowded server, with a tiny cache, gives each request the answer that it would get alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import COUNTING, Launch, wait_until

BLOCK = 32
FREE_BLOCKS = 12
CROWDED = ["--max-batch-total-tokens", FREE_BLOCKS * BLOCK, "--speculate", 3, "--always-draft"]


@pytest.fixture(scope="module")
def launch(smollm2_exl2):
    with Launch(smollm2_exl2, *CROWDED) as launch:
        yield launch


@pytest.fixture(scope="module")
def crowded(launch):
    return launch.client()


@pytest.fixture(scope="module")
def uncached(smollm2_exl2):
    with Launch(smollm2_exl2, env={"PREFIX_CACHING": "0"}) as launch:
        yield launch.client()


def completion(prompt, max_tokens, **options):
    return {"prompt": prompt, "max_tokens": max_tokens, "logprobs": 2, "ignore_eos": True} | options


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def bodies_that_diverge_at_block_edges(rng):
    """Each prompt diverges from one of two shared prefixes at a block's edge, or one token off."""
    for prefix in (rng.choices(range(100, 9000), k=3 * BLOCK + 1) for _ in range(2)):
        for edge in (BLOCK, 2 * BLOCK, 3 * BLOCK):
            for length in (edge - 1, edge, edge + 1):
                yield completion(prefix[:length], 6, temperature=0)
                own = rng.choices(range(100, 9000), k=rng.randint(1, 30))
                yield completion(prefix[:length] + own, rng.randint(2, 12), seed=length)


def test_every_answer_is_the_solo_one_and_every_block_comes_back(launch, crowded, uncached):
    rng = random.Random(0)
    # These start together, in one block each. A request gains 1 to 4 tokens a step, so when the
    # fastest needs its fourth block, the others have two each. That is more than the cache holds.
    growing = [completion([100 + seed] * 20, 3 * BLOCK - 10, seed=seed) for seed in range(6)]
    bodies = [*growing, *bodies_that_diverge_at_block_edges(rng)]
    solo = [uncached.reply("/v1/completions", body) for body in bodies]
    assert not any(map(cached_tokens, solo))
    counters = ("shardline_preemptions", "shardline_prefix_cache_hit_tokens")
    before = {name: crowded.metric(name) for name in counters}

    def visit(index, leave_after):
        if leave_after is None:
            assert (
                crowded.reply("/v1/completions", bodies[index])["choices"] == solo[index]["choices"]
            )
            return
        with crowded.post(
            "/v1/completions", bodies[index] | {"stream": True}, stream=True
        ) as reply:
            list(zip(range(leave_after), reply.iter_lines(chunk_size=None), strict=False))

    later = [(index, None) for index in range(len(growing), len(bodies))]
    later += [(index, index % 9) for index in range(len(bodies))]
    rng.shuffle(later)
    with crowded.expecting_drafts(), ThreadPoolExecutor(32) as pool:
        with launch.holding(len(growing)):
            visits = [pool.submit(visit, index, None) for index in range(len(growing))]
        visits += [pool.submit(visit, *arguments) for arguments in later]
        for future in visits:
            future.result()

    wait_until(lambda: crowded.metric("shardline_kv_cache_blocks", state="used") == 0)
    unused = (crowded.metric("shardline_kv_cache_blocks", state=s) for s in ("cached", "free"))
    assert sum(unused) == FREE_BLOCKS
    for name in counters:
        assert crowded.metric(name) > before[name], name


def test_the_next_turn_finds_the_last_answer_in_the_cache(crowded, uncached):
    first = crowded.generate("Once upon a time", max_new_tokens=70, decoder_input_details=True)
    story = [token["id"] for token in first["details"]["prefill"] + first["details"]["tokens"]]
    body = completion([*story, 198], 5, temperature=0)

    reply = crowded.reply("/v1/completions", body)

    assert cached_tokens(reply) == 2 * BLOCK
    assert reply["choices"] == uncached.reply("/v1/completions", body)["choices"]


@pytest.mark.parametrize(
    "parameters",
    [
        {"top_n_tokens": 2},
        {"temperature": 0.7, "top_p": 0.9, "seed": 1},
        {"repetition_penalty": 1.05, "frequency_penalty": 0.02, "watermark": True},
    ],
)
def test_accepted_draft_tokens_change_no_answer(crowded, uncached, parameters):
    request = {"inputs": f"{COUNTING}\n{COUNTING}\n1, 2,", "max_new_tokens": 60, **parameters}
    with crowded.expecting_drafts(outcome="right"):
        assert crowded.generate(**request) == uncached.generate(**request)
