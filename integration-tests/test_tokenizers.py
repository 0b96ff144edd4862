"""A model with nothing but a `tokenizer.model` for a vocabulary, against transformers."""

import pytest
from transformers import AutoTokenizer

from checkpoint_files import copy_fixture
from harness import Launch, token_ids
from tokenizer_files import TEXTS, sentencepiece_model, write_files

PROMPT = "You may copy"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = copy_fixture("llama-exl2", tmp_path_factory.mktemp("sentencepiece"))
    # The special tokens are left to the class.
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}<tool>",
    }
    contents = {
        "tokenizer.json": None,
        "tokenizer.model": sentencepiece_model(),
        "tokenizer_config.json": settings,
        "added_tokens.json": {"<tool>": 480},
    }
    return write_files(directory, contents)


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def server(model):
    with Launch(model) as launch:
        yield launch.client()


def test_prompts_and_chats_get_transformers_ids(server, tokenizer):
    for text in filter(None, TEXTS):
        assert token_ids(server.reply("/tokenize", {"inputs": text})) == tokenizer.encode(text)
        # transformers reads special tokens in any message, and the server not in a user's.
        messages = [{"role": "system" if "<s>" in text else "user", "content": text}]
        tokens = server.reply("/chat_tokenize", {"messages": messages})["tokenize_response"]
        assert token_ids(tokens) == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("phrase", [" the  Work, 漢字 and 🦀", "ing café\n of "])
def test_streamed_text_is_what_transformers_decodes(server, tokenizer, phrase):
    grammar = {"type": "regex", "value": phrase}
    events = list(server.stream(PROMPT, grammar=grammar, max_new_tokens=64))
    tokens = [event["token"] for event in events]
    streamed = "".join(token["text"] for token in tokens if not token["special"])

    whole = tokenizer.decode(tokenizer.encode(PROMPT) + token_ids(tokens), skip_special_tokens=True)
    assert PROMPT + streamed == whole
    assert streamed == events[-1]["generated_text"] == phrase
