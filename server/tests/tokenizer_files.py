"""Tokenizers in the forms that repositories have, trained on the spot."""

import functools
import io
import json
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines(keepends=True)

TEXTS = [
    "",
    "You may reproduce and distribute copies of the Work.",
    " a space first,  two here,\tand one last ",
    "Steps:\n\n1. Copy 2004 times.\r\n\n    2. Stop",
    "caf\u00e9 and cafe\u0301, 漢字 and 🦀",
    "<s>the</s> Work <|endoftext|>of <tool> the<tool>License <|end|> you",
]


def write_files(directory, contents):
    """Bytes are written as they are, None removes a file, and anything else becomes JSON."""
    directory.mkdir(exist_ok=True)
    for name, content in contents.items():
        if content is None:
            (directory / name).unlink(missing_ok=True)
        else:
            encoded = (
                content if isinstance(content, bytes) else json.dumps(content, indent=1).encode()
            )
            (directory / name).write_bytes(encoded)
    return directory


@functools.cache
def sentencepiece_model(size=480):
    """A `tokenizer.model` with Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=size,
        model_type="bpe",
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def byte_level(*rules):
    """The contents of a `tokenizer.json` like GPT-2's, which first splits text by `rules`."""
    tokenizer = Tokenizer(models.BPE())
    last = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*rules, last]) if rules else last
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=480,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return json.loads(tokenizer.to_str())


def vocabulary_and_merges():
    model = byte_level()["model"]
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    return {"vocab.json": model["vocab"], "merges.txt": "\n".join(lines).encode()}
