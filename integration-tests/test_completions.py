"""`/v1/completions`, as benchmark clients use it."""

from unittest.mock import ANY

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


def test_an_id_outside_the_vocabulary_is_refused(server, tokenizer):
    response = server.post(ROUTE, {"prompt": [1, len(tokenizer)], "max_tokens": 1})

    assert response.status_code == 422
    assert str(len(tokenizer)) in response.json()["error"]
