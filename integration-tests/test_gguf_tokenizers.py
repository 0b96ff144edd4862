"""The router with each kind of tokenizer that is rebuilt from GGUF's metadata."""

import json

import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from checkpoint_files import copy_fixture
from gguf_vocabularies import (
    byte_level_metadata,
    sentencepiece_metadata,
    sentencepiece_source,
    with_tokens,
)
from harness import Launch, token_ids
from text_generation_server.checkpoint.gguf.tokenizer import write_files
from tokenizer_files import TEXTS, byte_level

# Ids 480 to 482, of which the first is a gap.
MORE = {"[PAD480]": TokenType.UNUSED, "<turn>": TokenType.CONTROL, "déjà": TokenType.USER_DEFINED}
TEMPLATE = "<turn>{{ messages[0].content }}<turn>"


@pytest.fixture(
    scope="module", params=["llama", pytest.param("gpt2", marks=pytest.mark.exhaustive)]
)
def served(request, tmp_path_factory):
    """A client, the source tokenizer's `encode`, and the ids that go before a raw prompt."""
    scratch = tmp_path_factory.mktemp("gguf-tokenizer")
    if request.param == "llama":
        metadata, encode, bos = sentencepiece_metadata(), sentencepiece_source().encode, [1]
    else:
        source = Tokenizer.from_str(json.dumps(byte_level()))
        metadata = byte_level_metadata(scratch, source, "gpt-2", eos_token_id=0)
        encode, bos = lambda text: source.encode(text).ids, []
    model = copy_fixture("llama-exl2", scratch)
    write_files(
        with_tokens(metadata, MORE) | {"tokenizer.chat_template": TEMPLATE}, "m.gguf", model
    )
    with Launch(model) as launch:
        yield launch.client(), encode, bos


def test_prompts_and_chats_get_the_sources_ids(served):
    server, encode, bos = served
    for text in [*TEXTS[1:-1], " ".join(TEXTS[1:-1]) * 400]:
        assert token_ids(server.reply("/tokenize", {"inputs": text})) == [*bos, *encode(text)]
    for text in [*TEXTS[1:-1], "a user's <turn> is text"]:
        messages = [{"role": "user", "content": text}]
        tokens = server.reply("/chat_tokenize", {"messages": messages})["tokenize_response"]
        assert token_ids(tokens) == [481, *encode(text), 481]


@pytest.mark.parametrize("phrase", [" the  Work, 漢字 and 🦀", "ing café\n of ", "déjà vu, déjà"])
def test_a_grammar_and_the_stream_agree_on_the_tokens_bytes(served, phrase):
    grammar = {"type": "regex", "value": phrase}
    events = list(served[0].stream("You may copy", grammar=grammar, max_new_tokens=64))
    streamed = "".join(it["token"]["text"] for it in events if not it["token"]["special"])
    assert streamed == events[-1]["generated_text"] == phrase


def test_an_added_token_is_plain_text(served):
    body = {"prompt": "You may", "max_tokens": 2, "temperature": 0, "logit_bias": {"482": 100}}
    assert served[0].reply("/v1/completions", body)["choices"][0]["text"] == "déjàdéjà"
