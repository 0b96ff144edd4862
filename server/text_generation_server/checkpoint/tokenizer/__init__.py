"""Turns a checkpoint's tokenizer, whatever files it comes in, into the one file of the router.

Only transformers knows what those files mean, so `conversion` runs in a cached subprocess. The
chat templates and generation settings are added afterwards, so models that differ only in those
share it. A tokenizer that we made ourselves, from a GGUF file, needs no conversion.
"""

import json
from hashlib import blake2b
from pathlib import Path

from loguru import logger
from tokenizers import Tokenizer

from text_generation_server.checkpoint import asset_cache, files
from text_generation_server.checkpoint.tokenizer import conversion, settings, tekken
from text_generation_server.checkpoint.tokenizer.conversion import Converted
from text_generation_server.checkpoint.tokenizer.sources import (
    IS_CONVERTED,
    TOKENIZER_CONFIG,
    read_sources,
)
from text_generation_server.checkpoint.transformers_call import cached_call

__all__ = ["load", "prepare", "read_sources", "require_usable", "special_tokens"]

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "mask_token")


def prepare(directory: Path) -> Path:
    """Writes the prepared tokenizer: the strict JSON that `router/src/text/prepared.rs` reads."""
    converted = _convert_and_log(directory)
    templates = settings.chat_templates(directory)
    fields = {
        "special_tokens": converted.special_tokens,
        "split_special_tokens": converted.split_special_tokens,
        "chat_templates": templates.by_name,
        "chat_template_origin": templates.origin,
        "eos_token_ids": settings.eos_token_ids(directory),
        "model_max_length": settings.model_max_length(directory),
        "sampling_defaults": settings.sampling_defaults(directory),
    }
    # The tokenizer is spliced in as text, because parsing a large vocabulary takes a second.
    content = f'{json.dumps(fields)[:-1]}, "tokenizer": {converted.tokenizer}}}'.encode()
    key = blake2b(content, digest_size=16).hexdigest()
    return asset_cache.get_or_create("tokenizer", key, lambda: content).path


def require_usable(directory: Path) -> None:
    """Raises if the tokenizer cannot be converted. Otherwise `prepare` finds the result cached."""
    _convert(directory)


def load(directory: Path) -> Tokenizer:
    """The tokenizer that the router runs for the model in `directory`."""
    converted = _convert_and_log(directory)
    tokenizer: Tokenizer = Tokenizer.from_str(converted.tokenizer)
    tokenizer.encode_special_tokens = converted.split_special_tokens
    return tokenizer


def special_tokens(directory: Path) -> dict[str, str]:
    """By their names in a chat template, such as `bos_token`."""
    tokens = _convert(directory).special_tokens
    return {name: text for name, text in tokens.items() if name.endswith("_token")}


def _convert(directory: Path) -> Converted:
    sources = read_sources(directory)
    config = json.loads(sources.get(TOKENIZER_CONFIG, "{}"))
    if config.get(IS_CONVERTED) is True and files.TOKENIZER in sources:
        # transformers would rebuild it by `model_type`, with that family's usual splitting rules.
        named = {name: text for name, text in config.items() if name in _TOKEN_NAMES}
        return Converted(sources[files.TOKENIZER].decode(), named, False, [])
    fields = cached_call("tokenizer", conversion.convert, sources, directory, helpers=[tekken])
    return Converted(*fields)


def _convert_and_log(directory: Path) -> Converted:
    converted = _convert(directory)
    for level, message in converted.log:
        logger.log(level, message)
    return converted
