"""Has transformers build a tokenizer from a model's files, and checks what it built.

transformers 5 takes only the vocabulary from many a `tokenizer.json`, and the rest from a class.
We follow it, except where that class contradicts what the vocabulary was learned with.

As a program, this reads `convert`'s arguments pickled, and prints its result or error as JSON.
"""

import json
import pickle
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from text_generation_server.checkpoint import tokenizer_tekken
from text_generation_server.checkpoint.files import TOKENIZER
from text_generation_server.checkpoint.tokenizer_tekken import TEKKEN
from text_generation_server.utils.errors import UserError

SENTENCEPIECE = "tokenizer.model"
VOCABULARY_AND_MERGES = ("vocab.json", "merges.txt")
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"

Sources = dict[str, bytes]
"""The contents of files, by name."""

Json = dict[str, Any]

Remark = tuple[str, str]
"""A level of the log, and a message."""

_RESTORE = "restore the tokenizer's files from the original model"


class Converted(NamedTuple):
    tokenizer: str
    """A `tokenizer.json`, with every added token, and neither padding nor truncation."""
    settings: Json
    """What that file cannot hold: the special tokens' names, and `split_special_tokens`."""
    remarks: list[Remark]


def convert(sources: Sources, directory: Path) -> Converted:
    """`directory` is where the files came from, for messages. Nothing is read from it."""
    _check_vocabulary(sources, directory)
    try:
        return _convert(sources, directory)
    except UserError:
        raise
    except Exception as error:  # transformers raises every kind.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(
            f"transformers cannot build a tokenizer from {', '.join(sorted(sources))} in "
            f"{directory} ({cause}); check `tokenizer_class` in {SETTINGS}, or {_RESTORE}"
        ) from error


def _check_vocabulary(sources: Sources, directory: Path) -> None:
    """transformers' own errors would not say which file is damaged."""
    from sentencepiece import SentencePieceProcessor

    parsers = {
        TOKENIZER: Tokenizer.from_buffer,
        SENTENCEPIECE: SentencePieceProcessor().LoadFromSerializedProto,
        TEKKEN: tokenizer_tekken.with_special_tokens,
        "vocab.json": json.loads,
        "merges.txt": bytes.decode,
    }
    for name in sorted(sources.keys() & parsers.keys()):
        try:
            parsers[name](sources[name])
        except Exception as error:  # The libraries raise nothing narrower.
            raise UserError(f"Cannot read {directory / name} ({error}); {_RESTORE}") from error


def _convert(sources: Sources, directory: Path) -> Converted:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    settings = json.loads(sources.get(SETTINGS, "{}"))
    written = json.loads(sources[TOKENIZER]) if TOKENIZER in sources else None
    remarks: list[Remark] = []
    if code := _repository_code(settings):
        if written is None:
            raise UserError(
                f"{directory / SETTINGS} names the class {code}, but a repository's code is never "
                f"run; use a copy of the model that has a {TOKENIZER}"
            )
        remark = f"The tokenizer's own code ({code}) is not run; the ids follow {TOKENIZER}"
        remarks.append(("WARNING", remark))

    if TEKKEN in sources:
        built = _build(PreTrainedTokenizerFast, sources | _completed_tekken(sources, settings))
    else:
        built = _build(PreTrainedTokenizerFast if code else AutoTokenizer, sources)
    if not _suits_vocabulary(built, written, sources):
        remark = (
            f"transformers would read this tokenizer as a {type(built).__name__}, which is for "
            "another kind of vocabulary; the ids follow the tokenizer's own file"
        )
        remarks.append(("INFO", remark))
        built = _build(PreTrainedTokenizerFast, sources)
    built.backend_tokenizer.no_padding()
    built.backend_tokenizer.no_truncation()
    result = json.loads(built.backend_tokenizer.to_str())
    if len(built) == len(built.added_tokens_decoder):
        raise ValueError(f"{type(built).__name__} finds no vocabulary in them")

    if written is not None and _loses_splitting_rules(result, written):
        result["pre_tokenizer"] = written["pre_tokenizer"]
        remark = (
            f"Text is split by the rules in {TOKENIZER}, which transformers' "
            f"{type(built).__name__} drops; the two give different ids for some texts"
        )
        remarks.append(("INFO", remark))
    if misplaced := _misplaced_tokens(built.get_vocab(), settings, sources):
        remarks.append(("WARNING", misplaced))
    named = {name: str(token) for name, token in built.special_tokens_map.items()}
    named_and_split = named | {"split_special_tokens": bool(built.split_special_tokens)}
    return Converted(json.dumps(result, ensure_ascii=False), named_and_split, remarks)


def _build(loader: Any, sources: Sources) -> Any:
    """The copy has none of the repository's code, so there is nothing that could be run."""
    with TemporaryDirectory(prefix="shardline-tokenizer-") as folder:
        for name, content in sources.items():
            Path(folder, name).write_bytes(content)
        return loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _completed_tekken(sources: Sources, settings: Json) -> Sources:
    return {
        TEKKEN: tokenizer_tekken.with_special_tokens(sources[TEKKEN]),
        SETTINGS: json.dumps(tokenizer_tekken.DEFAULT_SETTINGS | settings).encode(),
    }


def _repository_code(settings: Json) -> str | None:
    """The class in the repository that stands for this tokenizer, unless transformers has it."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    auto_map = settings.get("auto_map") or {}
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    name = settings.get("tokenizer_class")
    if not classes or (name and tokenizer_class_from_name(name)):
        return None
    return classes if isinstance(classes, str) else str(next(filter(None, classes)))


def _suits_vocabulary(built: Any, written: Json | None, sources: Sources) -> bool:
    """A byte-level class loses the spaces of a SentencePiece vocabulary, and the reverse."""
    if not hasattr(built, "backend_tokenizer"):  # Written in Python, which the router cannot run.
        return False
    result = json.loads(built.backend_tokenizer.to_str())
    if written is None:
        return SENTENCEPIECE not in sources or "vocab.json" in sources or not _is_byte_level(result)
    model = result["model"]["type"]
    is_same_model = written["model"].get("type", model) == model
    return is_same_model and _is_byte_level(result) == _is_byte_level(written)


def _loses_splitting_rules(result: Json, written: Json) -> bool:
    """Byte-level merges never crossed the file's own cuts, such as those around each digit."""

    def rules(tokenizer: Json) -> list[Json]:
        stages = _stages(tokenizer.get("pre_tokenizer"))
        return [stage for stage in stages if stage["type"] != "ByteLevel"]

    return _is_byte_level(written) and rules(written) not in ([], rules(result))


def _is_byte_level(tokenizer: Json) -> bool:
    return any(stage["type"] == "ByteLevel" for stage in _stages(tokenizer.get("pre_tokenizer")))


def _stages(pre_tokenizer: Json | None) -> list[Json]:
    if pre_tokenizer is None:
        return []
    if pre_tokenizer["type"] != "Sequence":
        return [pre_tokenizer]
    return [stage for part in pre_tokenizer["pretokenizers"] for stage in _stages(part)]


def _misplaced_tokens(ids: dict[str, int], settings: Json, sources: Sources) -> str | None:
    """transformers numbers added tokens in turn, whatever ids they are listed with."""
    if "added_tokens_decoder" in settings:
        tokens = settings["added_tokens_decoder"].items()
        name, listed = SETTINGS, {token["content"]: int(number) for number, token in tokens}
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


def _main() -> None:
    # Makes torch look absent. transformers would import it, which doubles the time and memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with redirect_stdout(sys.stderr):
            answer = convert(*pickle.load(sys.stdin.buffer))._asdict()
    except UserError as error:
        answer = {"error": str(error)}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    _main()
