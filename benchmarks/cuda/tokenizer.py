"""A made-up tokenizer of any size, in the byte-level form that Qwen2's has."""

import string
from pathlib import Path

from text_generation_server.quantize.output import write_json

_END_OF_TEXT = "<|endoftext|>"
_SPACE, _NEWLINE = "\u0120", "\u010a"  # As byte-level vocabularies spell them.


def write(directory: Path, vocab_size: int) -> int:
    """Returns the id that ends a text, which is the last.

    Every token is whole ASCII, so no server holds one back as an unfinished character.
    """
    characters = [*string.ascii_letters, *string.digits, *string.punctuation, _SPACE, _NEWLINE]
    words = [f"{_SPACE}w{number}" for number in range(len(characters), vocab_size - 1)]
    vocabulary = {token: id_ for id_, token in enumerate([*characters, *words, _END_OF_TEXT])}
    end_of_text = {
        "id": vocabulary[_END_OF_TEXT],
        "content": _END_OF_TEXT,
        "special": True,
        **dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False),
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [end_of_text],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_json(directory / "tokenizer.json", tokenizer)
    write_json(directory / "tokenizer_config.json", {"eos_token": _END_OF_TEXT})
    return vocabulary[_END_OF_TEXT]
