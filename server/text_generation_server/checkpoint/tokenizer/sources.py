"""Reads the files of a checkpoint that decide a text's token ids."""

import json
from codecs import BOM_UTF8
from pathlib import Path

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.transformers_call import Sources
from text_generation_server.utils.errors import UserError

SENTENCEPIECE = "tokenizer.model"
VOCABULARY_AND_MERGES = ("vocab.json", "merges.txt")
TEKKEN = "tekken.json"
WORDPIECE = "vocab.txt"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"

IS_CONVERTED = "shardline_converted"
"""The key of `tokenizer_config.json` that says that we made the `tokenizer.json` beside it."""

_KEYS_THAT_CHOOSE_THE_CLASS = ("model_type", "tokenizer_class")


def read_sources(directory: Path) -> Sources:
    """Leaves out whatever cannot change the ids, so that similar models share one conversion."""
    present = files.list_names(directory)
    sources = {name: read_file(directory / name) for name in _vocabulary_files(present, directory)}
    for name in present.intersection((ADDED_TOKENS, SPECIAL_TOKENS)):
        sources[name] = json.dumps(Config.read(directory / name).values).encode()
    if TOKENIZER_CONFIG in present:
        # A key such as `vocab_file` holds a path, which could lead out of the model's folder.
        settings = {
            key: value
            for key, value in Config.read(directory / TOKENIZER_CONFIG).values.items()
            if key not in ("chat_template", "vocab", "merges")
            and not key.endswith(("_file", "_files"))
        }
        sources[TOKENIZER_CONFIG] = json.dumps(settings).encode()
    config = Config.read(directory / files.CONFIG)
    choice = {key: config.text(key) for key in _KEYS_THAT_CHOOSE_THE_CLASS if key in config}
    return sources | {files.CONFIG: json.dumps(choice).encode()}


def read_file(path: Path) -> bytes:
    """Text comes without the byte-order mark and the CRLF that Windows editors write."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from error
    files.refuse_lfs_pointer(path)
    if path.name == SENTENCEPIECE:
        return content
    return content.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")


def _vocabulary_files(present: set[str], directory: Path) -> list[str]:
    if files.TOKENIZER in present:
        return [files.TOKENIZER]
    forms = [form for form in ([SENTENCEPIECE], VOCABULARY_AND_MERGES) if present.issuperset(form)]
    if forms:
        return [name for form in forms for name in form]
    if others := [name for name in (TEKKEN, WORDPIECE) if name in present]:
        return others[:1]
    raise UserError(
        f"{directory} has no {files.TOKENIZER}, no {SENTENCEPIECE}, no {TEKKEN}, and no pair of "
        f"{' and '.join(VOCABULARY_AND_MERGES)}; copy the tokenizer from the original model"
    )
