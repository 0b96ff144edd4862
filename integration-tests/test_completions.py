"""`/v1/completions`, as benchmark clients use it."""

from unittest.mock import ANY

import openai
import pytest

from harness import COUNTING, chat_prompt

ROUTE = "/v1/completions"
CAPITAL = chat_prompt("What is the capital of France? Answer in one word.")


def usage(prompt_tokens, completion_tokens):
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": ANY},
    }


def test_token_ids_stand_for_their_text(server, tokenizer):
    texts = [COUNTING, "The opposite of hot is"]
    prompts = [tokenizer.encode(text) for text in texts]
    reply = server.reply(ROUTE, {"prompt": prompts, "max_tokens": 4, "temperature": 0})
    native = [server.generate(text, max_new_tokens=4) for text in texts]

    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    assert [choice["text"] for choice in reply["choices"]] == [n["generated_text"] for n in native]
    assert reply["choices"][0]["text"] == " 13,"
    assert reply["usage"] == usage(
        sum(map(len, prompts)), sum(n["details"]["generated_tokens"] for n in native)
    )


def test_a_stream_with_ignore_eos_runs_to_its_limit_and_reports_usage(server, tokenizer):
    prompt = tokenizer.encode(CAPITAL)
    body = {"prompt": prompt, "max_tokens": 64, "temperature": 0}
    (stopped,) = server.reply(ROUTE, body)["choices"]
    assert stopped["finish_reason"] == "stop"

    body |= {"ignore_eos": True}
    (whole,) = server.reply(ROUTE, body)["choices"]
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, summary, done = server.events(ROUTE, body)
    choices = [chunk["choices"][0] for chunk in chunks]

    assert whole["text"].startswith(stopped["text"])
    assert "<|im_end|>" not in whole["text"]
    assert "".join(choice["text"] for choice in choices) == whole["text"]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert (summary["choices"], summary["usage"]) == ([], usage(len(prompt), 64))
    assert done == "[DONE]"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of the whole route
def test_echo_gives_a_prompt_the_scores_that_it_had_as_an_output(server, tokenizer):
    start = "Un café coûte 3 €, and 漢字 means"
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        request = {"model": "any", "temperature": 0, "logprobs": 2, "echo": True}
        (first,) = client.completions.create(prompt=start, max_tokens=5, **request).choices
        ids = tokenizer.encode(first.text)
        (scored,) = client.completions.create(prompt=ids, max_tokens=0, **request).choices

    spans = tokenizer(first.text, return_offsets_mapping=True).offset_mapping
    assert first.text.startswith(start)
    assert (scored.text, scored.logprobs.tokens) == (first.text, first.logprobs.tokens)
    assert scored.logprobs.token_logprobs == first.logprobs.token_logprobs
    assert scored.logprobs.top_logprobs == first.logprobs.top_logprobs
    assert scored.logprobs.token_logprobs[0] is None
    assert all(len(top) in (2, 3) for top in scored.logprobs.top_logprobs[1:])
    # lm-evaluation-harness tells a greedy token by this equality.
    best = [max(top.values()) for top in scored.logprobs.top_logprobs[-5:]]
    assert best == scored.logprobs.token_logprobs[-5:]
    for choice in (first, scored):
        assert choice.logprobs.text_offset == [begin for begin, _ in spans]


def test_an_id_outside_the_vocabulary_is_refused(server, tokenizer):
    response = server.post(ROUTE, {"prompt": [1, len(tokenizer)], "max_tokens": 1})

    assert response.status_code == 422
    assert str(len(tokenizer)) in response.json()["error"]
