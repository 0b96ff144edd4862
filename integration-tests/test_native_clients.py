"""TGI's clients, unchanged, against a real model."""

import asyncio
import json
import re
from statistics import fmean

import huggingface_hub.errors
import pytest
import text_generation
import text_generation.errors
from huggingface_hub import AsyncInferenceClient, InferenceClient
from text_generation.types import Grammar

from harness import chat_prompt, token_ids

CAPITAL = chat_prompt("What is the capital of France?")
STORY = "Once upon a time, there was"
MONTHS = "The months of the year are January, February, March, April,"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "capital": {"type": "boolean"}},
    "required": ["city", "capital"],
    "additionalProperties": False,
}

# The client is written for an older pydantic.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def tgi(server):
    return text_generation.Client(server.url, timeout=300)


@pytest.fixture
def hub(server):
    return InferenceClient(server.url, token="unused")


def test_text_generation_gets_every_detail(tgi, tokenizer):
    answer = tgi.generate(CAPITAL, max_new_tokens=12, decoder_input_details=True, top_n_tokens=3)
    details = answer.details
    ids = [token.id for token in details.tokens]

    assert "Paris" in answer.generated_text
    assert answer.generated_text == tokenizer.decode(ids, skip_special_tokens=True)
    assert [token.id for token in details.prefill] == tokenizer.encode(CAPITAL)
    assert [len(top) for top in details.top_tokens] == [3] * details.generated_tokens
    assert [top[0].id for top in details.top_tokens] == ids


def test_text_generation_streams(tgi, server):
    async def stream_asynchronously():
        client = text_generation.AsyncClient(server.url, timeout=300)
        return [event async for event in client.generate_stream(MONTHS, stop_sequences=["July"])]

    events = list(tgi.generate_stream(MONTHS, stop_sequences=["July"]))

    assert "".join(event.token.text for event in events) == " May, June, July"
    assert events[-1].generated_text == " May, June, July"
    assert events[-1].details.finish_reason == "stop_sequence"
    assert asyncio.run(stream_asynchronously()) == events


def test_best_of_returns_the_likeliest_of_independent_samples(tgi):
    best = tgi.generate(STORY, max_new_tokens=8, do_sample=True, best_of=2)
    (other,) = best.details.best_of_sequences
    alone = tgi.generate(STORY, max_new_tokens=8, do_sample=True, seed=other.seed)

    assert best.details.seed != other.seed
    assert fmean(t.logprob for t in best.details.tokens) >= fmean(t.logprob for t in other.tokens)
    assert (alone.generated_text, alone.details.tokens) == (other.generated_text, other.tokens)


def test_truncation_keeps_the_end_of_the_prompt(tgi, tokenizer):
    answer = tgi.generate(MONTHS, max_new_tokens=1, truncate=4, decoder_input_details=True)

    assert [token.id for token in answer.details.prefill] == tokenizer.encode(MONTHS)[-4:]


def test_grammars_constrain_the_answer(tgi, hub):
    year = tgi.generate("The war ended in ", grammar=Grammar(type="regex", value=r"1[0-9]{3} AD"))
    city = hub.text_generation(
        CAPITAL, max_new_tokens=40, return_full_text=False, grammar={"type": "json", "value": CITY}
    )

    assert re.fullmatch(r"1[0-9]{3} AD", year.generated_text)
    assert year.details.finish_reason == "eos_token"
    assert list(json.loads(city)) == ["city", "capital"]


def test_each_client_raises_its_own_validation_error(tgi, hub):
    message = "`top_n_tokens` must be >= 0 and <= 5. Given: 6"
    with pytest.raises(text_generation.errors.ValidationError, match=message):
        tgi.generate(STORY, top_n_tokens=6)
    with pytest.raises(text_generation.errors.ValidationError, match=message):
        list(tgi.generate_stream(STORY, top_n_tokens=6))
    with pytest.raises(huggingface_hub.errors.ValidationError, match=message):
        hub.text_generation(STORY, top_n_tokens=6)
    with pytest.raises(huggingface_hub.errors.ValidationError, match=message):
        list(hub.text_generation(STORY, top_n_tokens=6, stream=True))


def test_the_hub_clients_agree_streamed_or_not(hub, server):
    sampling = {"max_new_tokens": 6, "typical_p": 0.9, "watermark": True, "seed": 7}

    async def ask_asynchronously():
        async with AsyncInferenceClient(server.url, token="unused") as client:
            stream = await client.text_generation(STORY, stream=True, **sampling)
            pieces = [piece async for piece in stream]
            return await client.text_generation(STORY, details=True, **sampling), pieces

    whole = hub.text_generation(STORY, details=True, **sampling)
    pieces = list(hub.text_generation(STORY, stream=True, **sampling))

    assert whole.generated_text == STORY + "".join(pieces)
    assert (whole.details.seed, whole.details.generated_tokens) == (7, 6)
    assert asyncio.run(ask_asynchronously()) == (whole, pieces)


def test_the_hub_client_reads_the_status(server, smollm2_exl2):
    # It refuses these two calls unless the provider is named, though it calls only the URL.
    hub = InferenceClient(server.url, provider="hf-inference", token="unused")

    assert hub.health_check()
    assert hub.get_endpoint_info()["model_id"] == str(smollm2_exl2)


def test_langchain_samples_with_its_defaults_and_strips_the_stop_string(server):
    from langchain_huggingface import HuggingFaceEndpoint  # slow to import

    model = HuggingFaceEndpoint(endpoint_url=server.url, max_new_tokens=8, seed=7)
    defaults = {"temperature": 0.8, "top_p": 0.95, "typical_p": 0.95}
    sampled = server.generate(STORY, max_new_tokens=8, seed=7, do_sample=True, **defaults)
    text = sampled["generated_text"]
    stop = text.split()[2]

    assert model.invoke(STORY) == "".join(model.stream(STORY)) == text
    assert model.invoke(STORY, stop=[stop]) == text[: text.index(stop)]


def test_tokenize_counts_bytes(server, tokenizer):
    text = "<|im_start|>Un café, s'il vous plaît"
    tokens = server.reply("/tokenize", {"inputs": text})
    expected = tokenizer(text, return_offsets_mapping=True)

    assert token_ids(tokens) == expected["input_ids"]
    for token, (start, stop) in zip(tokens, expected["offset_mapping"], strict=True):
        assert (
            token["text"]
            == text[start:stop]
            == text.encode()[token["start"] : token["stop"]].decode()
        )
