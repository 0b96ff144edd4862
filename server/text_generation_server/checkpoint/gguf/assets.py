"""The small files that a GGUF model would have as a Hugging Face checkpoint, in a cached folder."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from loguru import logger
from xxhash import xxh3_128

from text_generation_server.checkpoint import asset_cache, files
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf import tokenizer
from text_generation_server.checkpoint.gguf.file import GgufFile
from text_generation_server.checkpoint.gguf.header import Strings
from text_generation_server.checkpoint.gguf.source import GgufSource
from text_generation_server.checkpoint.tokenizer.sources import TOKENIZER_CONFIG, read_file
from text_generation_server.utils.errors import UserError

_END_KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
_MIN_SHARED_TOKENS = 0.9
"""Converters respell added tokens and pad the list, so not all tokens are as in the source."""


def directory(file: GgufFile, config: Config, source: GgufSource) -> Path:
    """`file` is the first of `source`, and may still be on the Hub."""
    metadata, origin = file.header.metadata, str(file.path)
    ends = [metadata[key] for key in _END_KEYS if type(metadata.get(key)) is int]
    values = {**config.values, "eos_token_id": ends or None}
    given = {files.CONFIG: json.dumps(values, indent=2).encode()}
    if (card := source.folder / files.MODEL_CARD).is_file():
        given[files.MODEL_CARD] = read_file(card)
    try:
        tokenizer.check(metadata, origin)
    except UserError as refusal:
        given |= _source_tokenizer(file, source, refusal)

    def create() -> dict[str, bytes]:
        return given if files.TOKENIZER in given else given | _own_tokenizer(metadata, origin)

    key = f"{_code_version()}{file.header.digest}{asset_cache.checksum(given)}"
    return asset_cache.get_or_create_folder(
        "translation", xxh3_128(key.encode()).hexdigest(), create
    )


@cache
def _code_version() -> str:
    digest = xxh3_128(version("tokenizers").encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _own_tokenizer(metadata: Mapping[str, Any], origin: str) -> dict[str, bytes]:
    try:
        with TemporaryDirectory(prefix="shardline-") as name:
            tokenizer.write_files(metadata, origin, folder := Path(name))
            return {name: (folder / name).read_bytes() for name in files.list_names(folder)}
    except OSError as error:
        raise UserError(
            f"Cannot write the tokenizer of {origin} ({error}); set TMPDIR to a writable folder"
        ) from error


def _source_tokenizer(file: GgufFile, source: GgufSource, refusal: UserError) -> dict[str, bytes]:
    """The tokenizer's files from beside the model, for one whose own tokenizer is refused."""
    required = (files.TOKENIZER, TOKENIZER_CONFIG)
    places = (source.paths[0].parent, source.folder)
    place = next((p for p in places if all((p / name).is_file() for name in required)), None)
    if place is None:
        raise UserError(
            f"{refusal}. To use the source model's tokenizer, put its {' and '.join(required)}, "
            "and any chat_template.jinja, in a local folder with the GGUF file, and name that file"
        ) from refusal
    _require_same_tokens(file, place / files.TOKENIZER)
    logger.info(f"Using the tokenizer in {place}, since that of {file.path.name} is not supported")
    return {name: read_file(place / name) for name in files.text_files(files.list_names(place))}


def _require_same_tokens(file: GgufFile, path: Path) -> None:
    """A folder may hold several models, and the tokenizer of only one."""
    tokens = file.header.metadata.get("tokenizer.ggml.tokens")
    model = Config.read(path).section("model")
    vocabulary = model.values.get("vocab") if model else None
    if not isinstance(tokens, Strings) or not isinstance(vocabulary, dict):
        return  # A file may have no vocabulary at all, and a Unigram model lists its own otherwise.
    shared = sum(vocabulary.get(token) == index for index, token in enumerate(tokens))
    if shared < _MIN_SHARED_TOKENS * min(len(tokens), len(vocabulary)):
        raise UserError(
            f"{path} gives other ids to the tokens of {file.path.name}; "
            "replace it with the tokenizer of the model that this file was converted from"
        )
