"""Has transformers build a tokenizer from a model's files, and checks what it built.

transformers 5 takes only the vocabulary from many `tokenizer.json` files, and the rest from a
class. We follow it, except where that class contradicts how the vocabulary was trained.

This module runs in the subprocess of `transformers_call`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from text_generation_server.checkpoint.files import TOKENIZER
from text_generation_server.checkpoint.tokenizer.sources import (
    ADDED_TOKENS,
    SENTENCEPIECE,
    TEKKEN,
    TOKENIZER_CONFIG,
)
from text_generation_server.checkpoint.tokenizer.tekken import DEFAULT_SETTINGS, with_special_tokens
from text_generation_server.checkpoint.transformers_call import Sources, from_pretrained
from text_generation_server.utils.errors import UserError

Json = dict[str, Any]

LogRecord = tuple[str, str]
"""A log level and a message."""

_RESTORE = "restore the tokenizer's files from the original model"


class Converted(NamedTuple):
    tokenizer: str
    """A `tokenizer.json`, with every added token, and neither padding nor truncation."""
    special_tokens: dict[str, str]
    """By their names in a chat template, such as `bos_token`."""
    split_special_tokens: bool
    """Whether the text of a special token is tokenized as ordinary text."""
    log: list[LogRecord]
    """What to tell the operator at every start, not only at the one that converts."""


def convert(sources: Sources, directory: Path) -> Converted:
    """`directory` is where the files came from, for messages. Nothing is read from it."""
    _check_vocabulary(sources, directory)
    try:
        return _convert(sources, directory)
    except UserError:
        raise
    except Exception as error:  # transformers has no common exception type.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(
            f"transformers cannot build a tokenizer from {', '.join(sorted(sources))} in "
            f"{directory} ({cause}); check `tokenizer_class` in {TOKENIZER_CONFIG}, or {_RESTORE}"
        ) from error


def _check_vocabulary(sources: Sources, directory: Path) -> None:
    """Parses each file by itself, since transformers' errors do not name the damaged one."""
    from sentencepiece import SentencePieceProcessor

    parsers = {
        TOKENIZER: Tokenizer.from_buffer,
        SENTENCEPIECE: SentencePieceProcessor().LoadFromSerializedProto,
        TEKKEN: with_special_tokens,
        "vocab.json": json.loads,
        "merges.txt": bytes.decode,
        "vocab.txt": bytes.decode,
    }
    for name in sorted(sources.keys() & parsers.keys()):
        try:
            parsers[name](sources[name])
        except Exception as error:  # The libraries raise nothing narrower.
            raise UserError(f"Cannot read {directory / name} ({error}); {_RESTORE}") from error


def _convert(sources: Sources, directory: Path) -> Converted:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    settings = json.loads(sources.get(TOKENIZER_CONFIG, "{}"))
    original = json.loads(sources[TOKENIZER]) if TOKENIZER in sources else None
    log: list[LogRecord] = []
    if code := _repository_code(settings):
        if original is None:
            raise UserError(
                f"{directory / TOKENIZER_CONFIG} names the class {code}, but a repository's code "
                f"is never run; use a copy of the model that has a {TOKENIZER}"
            )
        message = f"The tokenizer's own code ({code}) is not run; the ids follow {TOKENIZER}"
        log.append(("WARNING", message))

    if TEKKEN in sources:
        built = from_pretrained(
            PreTrainedTokenizerFast, sources | _completed_tekken(sources, settings)
        )
    else:
        built = from_pretrained(PreTrainedTokenizerFast if code else AutoTokenizer, sources)
    if not _suits_vocabulary(built, original, sources):
        message = (
            f"transformers would read this tokenizer as a {type(built).__name__}, which is for "
            "another kind of vocabulary; the ids follow the tokenizer's own file"
        )
        log.append(("INFO", message))
        built = from_pretrained(PreTrainedTokenizerFast, sources)
    built.backend_tokenizer.no_padding()
    built.backend_tokenizer.no_truncation()
    result = json.loads(built.backend_tokenizer.to_str())
    if len(built) == len(built.added_tokens_decoder):
        raise ValueError(f"{type(built).__name__} finds no vocabulary in them")

    if original is not None and _loses_splitting_rules(result, original):
        result["pre_tokenizer"] = original["pre_tokenizer"]
        message = (
            f"Text is split by the rules in {TOKENIZER}, which transformers' "
            f"{type(built).__name__} drops; the two give different ids for some texts"
        )
        log.append(("INFO", message))
    if misplaced := _misplaced_tokens(built.get_vocab(), settings, sources):
        log.append(("WARNING", misplaced))
    named = {name: str(token) for name, token in built.special_tokens_map.items()}
    tokenizer = json.dumps(result, ensure_ascii=False)
    return Converted(tokenizer, named, bool(built.split_special_tokens), log)


def _completed_tekken(sources: Sources, settings: Json) -> Sources:
    return {
        TEKKEN: with_special_tokens(sources[TEKKEN]),
        TOKENIZER_CONFIG: json.dumps(DEFAULT_SETTINGS | settings).encode(),
    }


def _repository_code(settings: Json) -> str | None:
    """The remote-code class that `auto_map` names, unless transformers has one of its own."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    auto_map = settings.get("auto_map") or {}
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    name = settings.get("tokenizer_class")
    if not classes or (name and tokenizer_class_from_name(name)):
        return None
    return classes if isinstance(classes, str) else str(next(filter(None, classes)))


def _suits_vocabulary(built: Any, original: Json | None, sources: Sources) -> bool:
    """A byte-level class loses the spaces of a SentencePiece vocabulary, and the reverse."""
    if not hasattr(built, "backend_tokenizer"):  # The router cannot run a pure-Python class.
        return False
    result = json.loads(built.backend_tokenizer.to_str())
    if original is None:
        return SENTENCEPIECE not in sources or "vocab.json" in sources or not _is_byte_level(result)
    model = result["model"]["type"]
    is_same_model = original["model"].get("type", model) == model
    return is_same_model and _is_byte_level(result) == _is_byte_level(original)


def _loses_splitting_rules(result: Json, original: Json) -> bool:
    """Whether the class drops pre-tokenizer rules that the BPE merges were trained with."""

    def rules(tokenizer: Json) -> list[Json]:
        stages = _stages(tokenizer.get("pre_tokenizer"))
        return [stage for stage in stages if stage["type"] != "ByteLevel"]

    return _is_byte_level(original) and rules(original) not in ([], rules(result))


def _is_byte_level(tokenizer: Json) -> bool:
    return any(stage["type"] == "ByteLevel" for stage in _stages(tokenizer.get("pre_tokenizer")))


def _stages(pre_tokenizer: Json | None) -> list[Json]:
    if pre_tokenizer is None:
        return []
    if pre_tokenizer["type"] != "Sequence":
        return [pre_tokenizer]
    return [stage for part in pre_tokenizer["pretokenizers"] for stage in _stages(part)]


def _misplaced_tokens(ids: dict[str, int], settings: Json, sources: Sources) -> str | None:
    """A warning if added tokens lost their listed ids: transformers numbers them consecutively."""
    if "added_tokens_decoder" in settings:
        tokens = settings["added_tokens_decoder"].items()
        name, listed = TOKENIZER_CONFIG, {token["content"]: int(number) for number, token in tokens}
    else:
        name, listed = ADDED_TOKENS, json.loads(sources.get(ADDED_TOKENS, "{}"))
    moved = [text for text, number in listed.items() if ids.get(text) != number]
    if not moved:
        return None
    return (
        f"{name} lists {moved[0]!r} as token {listed[moved[0]]}, but as in transformers it is "
        f"token {ids.get(moved[0])} ({len(moved)} of {len(listed)} added tokens moved); "
        "check that the tokenizer's files belong to one model"
    )
