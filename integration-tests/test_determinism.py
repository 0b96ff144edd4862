"""A request gets the same tokens and log-probabilities, to the bit, however it is scheduled."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import FIXTURES, Launch

PASSAGE = (
    "The keeper of the lighthouse kept a diary of the weather, the passing ships and the birds "
    "that rested on the rail. In winter the boat came once a month with oil, flour and letters, "
    "and he read each letter twice before he put it away. One morning in March he saw"
)
SAMPLERS = [
    {},
    {"do_sample": True},
    {"repetition_penalty": 1.3, "top_n_tokens": 3},
    {"temperature": 0.7, "top_p": 0.9, "decoder_input_details": True},
    {"decoder_input_details": True},
    {"top_k": 40, "typical_p": 0.9, "frequency_penalty": 0.5, "top_n_tokens": 2},
]
# Lengths differ, so requests join and leave at different steps and straddle blocks differently.
REQUESTS = [
    {
        "inputs": " ".join(PASSAGE.split()[: 3 * i + 1]),
        "max_new_tokens": (100 if i < 4 else 30) - i,
        "seed": i,
        **SAMPLERS[i % len(SAMPLERS)],
    }
    for i in range(16)
]

SMALL_STEPS = ["--max-batch-prefill-tokens", 7]
# Any one request fits. The first four start small enough to be admitted together, and outgrow it.
SMALL_CACHE = ["--max-batch-total-tokens", 160]


def answer(client, concurrency):
    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(lambda request: client.generate(**request), REQUESTS))


@pytest.fixture(scope="module")
def solo_answers(server):
    return answer(server, concurrency=1)


def test_concurrent_requests_get_their_solo_answers(server, solo_answers):
    assert answer(server, concurrency=16) == solo_answers


def test_threads_and_uneven_steps_do_not_change_an_answer(smollm2_exl2, solo_answers):
    with Launch(smollm2_exl2, "--max-batch-prefill-tokens", 61, "--threads", 3) as launch:
        assert answer(launch.client(), concurrency=16) == solo_answers


def test_small_steps_and_preemption_do_not_change_an_answer(smollm2_exl2, solo_answers):
    flags = [*SMALL_STEPS, *SMALL_CACHE, "--threads", 1, "--log-level", "debug"]
    with Launch(smollm2_exl2, *flags) as launch, ThreadPoolExecutor(len(REQUESTS)) as pool:
        client = launch.client()
        with launch.holding(4):
            answers = [pool.submit(client.generate, **request) for request in REQUESTS[:4]]
        answers += [pool.submit(client.generate, **request) for request in REQUESTS[4:]]
        assert [future.result() for future in answers] == solo_answers
        assert any("preempting" in line for line in launch.log), "nothing was preempted"


@pytest.mark.parametrize(
    ("checkpoint", "dtype"),
    [
        # `test_cpu_replay.py` varies this one's chunks, threads and batch in-process.
        pytest.param("exl2/gemma2-exl2", "float16", marks=pytest.mark.exhaustive),
        ("gptq/gpt-neox-gptq", "float32"),
    ],
)
def test_other_families_are_deterministic_too(checkpoint, dtype):
    model = [FIXTURES / checkpoint, "--dtype", dtype]
    cramped = [*SMALL_STEPS, "--max-batch-total-tokens", 224, "--threads", 1]
    with Launch(*model, "--threads", 2) as alone, Launch(*model, *cramped) as crowded:
        assert answer(crowded.client(), concurrency=16) == answer(alone.client(), concurrency=1)


@pytest.mark.parametrize("dtype", [pytest.param("int8", marks=pytest.mark.exhaustive), "int4"])
def test_a_quantized_cache_is_deterministic_too(dtype):
    model = [FIXTURES / "gptq/qwen2-gptq", "--kv-cache-dtype", dtype]
    cramped = [*SMALL_STEPS, "--max-batch-total-tokens", 224, "--threads", 1]
    cramped += ["--speculate", 3, "--always-draft"]
    with Launch(*model, "--threads", 2) as alone, Launch(*model, *cramped) as crowded:
        client = crowded.client()
        with client.expecting_drafts():
            assert answer(client, concurrency=16) == answer(alone.client(), concurrency=1)
        assert any(f"with an {dtype} KV cache" in line for line in alone.log)
