"""The native routes, on a real model in EXL2."""

import pytest

from harness import COUNTING, chat_prompt, token_ids

CAPITAL = chat_prompt("What is the capital of France? Answer in one short sentence.")
STORY = "Once upon a time, there was"
MONTHS = "The months of the year are January, February, March, April,"


def streamed_text(tokens):
    return "".join(token["text"] for token in tokens if not token["special"])


def test_plain_http_streams_a_sensible_answer(server, tokenizer):
    *events, last = server.stream(CAPITAL, max_new_tokens=200)

    assert "Paris" in last["generated_text"]
    assert streamed_text(event["token"] for event in events) == last["generated_text"]
    assert [event["index"] for event in [*events, last]] == list(range(1, len(events) + 2))
    assert all(event["generated_text"] is None and event["details"] is None for event in events)
    assert (last["token"]["text"], last["token"]["special"]) == ("<|im_end|>", True)
    assert last["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": len(events) + 1,
        "input_length": len(tokenizer.encode(CAPITAL)),
        "seed": None,
    }


@pytest.mark.parametrize("phrase", ["🦀 ", "鬱蒼とした森、"])
def test_a_stream_never_breaks_a_character(server, tokenizer, phrase):
    prompt = phrase * 6 + phrase[0]
    whole = server.generate(prompt, max_new_tokens=30)
    events = list(server.stream(prompt, max_new_tokens=30))
    tokens = [event["token"] for event in events]

    assert tokens == whole["details"]["tokens"]
    assert events[-1]["generated_text"] == streamed_text(tokens) == whole["generated_text"]
    assert any(token["text"] == "" for token in tokens), "no character spanned two tokens"
    # The limit may cut the very last character short.
    text = whole["generated_text"].rstrip("\ufffd")
    assert text == tokenizer.decode(token_ids(tokens)).rstrip("\ufffd")
    assert phrase in text


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        pytest.param(["June"], " May, June", id="a token"),
        pytest.param(["June, July"], " May, June, July", id="across tokens"),
        pytest.param([", Ju"], " May, Ju", id="inside a token"),
        pytest.param(["July", "June,"], " May, June,", id="the first to occur"),
        pytest.param(["April, May", "July"], " May, June, July", id="not in the prompt"),
    ],
)
def test_a_stop_string_ends_the_text(server, stop, text):
    whole = server.generate(MONTHS, max_new_tokens=20, stop=stop)
    *_, last = server.stream(MONTHS, max_new_tokens=20, stop=stop)

    for answer in (whole, last):
        assert answer["generated_text"] == text
        assert answer["details"]["finish_reason"] == "stop_sequence"


def test_a_seed_decides_the_sample(server):
    def sample(**seed):
        return server.generate(STORY, max_new_tokens=20, do_sample=True, **seed)

    largest = 2**64 - 1
    seeded, unseeded = sample(seed=largest), sample()

    assert seeded["details"]["seed"] == largest
    assert sample(seed=largest) == seeded
    assert sample(seed=largest - 1)["generated_text"] != seeded["generated_text"]
    assert sample(seed=unseeded["details"]["seed"]) == unseeded


def test_sampling_among_one_token_is_greedy(server):
    greedy = server.generate(STORY, max_new_tokens=10, seed=7)
    sampled = server.generate(STORY, max_new_tokens=10, seed=7, top_k=1)

    assert sampled["generated_text"] == greedy["generated_text"]
    assert (greedy["details"]["seed"], sampled["details"]["seed"]) == (None, 7)
    assert [token["logprob"] for token in sampled["details"]["tokens"]] == [0] * 10


def test_a_bad_parameter_is_refused_by_name(server):
    error = {
        "error": "Input validation error: `temperature` must be strictly positive",
        "error_type": "validation",
    }
    response = server.post("/generate", {"inputs": COUNTING, "parameters": {"temperature": 0}})

    assert (response.status_code, response.json()) == (422, error)
    assert list(server.stream(COUNTING, temperature=0)) == [error]
