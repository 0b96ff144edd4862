"""Limits and the API key hold in the running server, and a client that leaves frees its share."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import COUNTING, Client, Launch

API_KEY = "correct-horse-battery"
CACHE_TOKENS = 512


@pytest.fixture(scope="module")
def launch(smollm2_exl2):
    flags = ["--max-batch-total-tokens", CACHE_TOKENS, "--max-batch-size", 2]
    # Larger than the cache, which must clamp it.
    flags += ["--max-batch-prefill-tokens", 4096]
    # The flags must win over variables, which the children would read too.
    env = {"HOSTNAME": "a-container", "MAX_BATCH_TOTAL_TOKENS": "64", "MAX_STOP_SEQUENCES": "1"}
    with Launch(smollm2_exl2, *flags, env={**env, "API_KEY": API_KEY}) as launch:
        yield launch


@pytest.fixture
def client(launch):
    return launch.client(API_KEY)


def test_info_reports_the_limits(client, smollm2_exl2):
    expected = {
        "model_id": str(smollm2_exl2),
        "max_total_tokens": CACHE_TOKENS,
        "max_input_tokens": CACHE_TOKENS - 1,
        "max_stop_sequences": 1,
        "max_concurrent_requests": 128,
    }
    info = client.get("/info").json()

    assert {key: info[key] for key in expected} == expected


def test_the_api_key_is_required_and_never_shown(launch, client):
    body = {"inputs": COUNTING, "parameters": {"max_new_tokens": 1}}
    stranger = Client(client.url)

    assert stranger.post("/generate", body).status_code == 401
    assert stranger.get("/health").status_code == 200
    assert client.post("/generate", body).status_code == 200
    assert API_KEY not in str(launch.log)
    assert API_KEY not in str(launch.processes())


def test_a_disconnect_frees_the_slot_and_the_blocks(client):
    def start_counting():
        events = client.stream(COUNTING, max_new_tokens=180)
        next(events)
        return events

    # The leaver is as long as the witness and starts later. If it ran on, the two would fill the
    # batch until the witness had ended.
    with ThreadPoolExecutor() as pool:
        witness = pool.submit(list, start_counting())
        start_counting().close()
        client.generate(COUNTING, max_new_tokens=1)
        assert not witness.done()
        assert witness.result()[-1]["details"]["generated_tokens"] == 180

    # This needs every block of the cache.
    body = {"prompt": [100] * (CACHE_TOKENS - 4), "max_tokens": 4, "ignore_eos": True}
    assert client.reply("/v1/completions", body)["usage"]["total_tokens"] == CACHE_TOKENS
