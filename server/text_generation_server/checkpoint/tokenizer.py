"""A model's tokenizer, whatever files it comes in, as the one `tokenizer.json` that we run.

Only transformers knows what those files mean, and it takes seconds and hundreds of megabytes to
import. So `tokenizer_conversion` runs in a process of its own, and its result is cached.
"""

import json
import os
import pickle
import subprocess
import sys
from codecs import BOM_UTF8
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

from loguru import logger
from tokenizers import Tokenizer

from text_generation_server.checkpoint import (
    files,
    tokenizer_cache,
    tokenizer_conversion,
    tokenizer_tekken,
)
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.tokenizer_conversion import (
    ADDED_TOKENS,
    SENTENCEPIECE,
    SETTINGS,
    SPECIAL_TOKENS,
    VOCABULARY_AND_MERGES,
    Converted,
    Sources,
)
from text_generation_server.checkpoint.tokenizer_tekken import TEKKEN
from text_generation_server.utils.errors import UserError

_KEYS_THAT_CHOOSE_THE_CLASS = ("model_type", "tokenizer_class")


def prepare(directory: Path) -> Path:
    """A folder with the model's `tokenizer.json`, and its special tokens in `SETTINGS`."""
    entry = _converted(directory)
    for level, remark in entry.remarks:
        logger.log(level, remark)
    return entry.folder


def require_usable(directory: Path) -> None:
    """Raises what `prepare` would, which then finds the work done."""
    _converted(directory)


def load(directory: Path) -> Tokenizer:
    """The tokenizer that the router runs for the model in `directory`."""
    folder = prepare(directory)
    tokenizer: Tokenizer = Tokenizer.from_file(str(folder / files.TOKENIZER))
    settings = Config.read(folder / SETTINGS)
    tokenizer.encode_special_tokens = settings.flag("split_special_tokens", False)
    return tokenizer


def special_tokens(directory: Path) -> dict[str, str]:
    """By their names in a chat template, such as `bos_token`."""
    settings = Config.read(prepare(directory) / SETTINGS).values
    return {name: text for name, text in settings.items() if name.endswith("_token")}


def read_sources(directory: Path) -> Sources:
    """All that decides the ids and nothing else, so that similar models share one conversion."""
    present = files.list_names(directory)
    sources = {name: _read(directory / name) for name in _vocabulary_files(present, directory)}
    for name in present.intersection((ADDED_TOKENS, SPECIAL_TOKENS)):
        sources[name] = json.dumps(Config.read(directory / name).values).encode()
    if SETTINGS in present:
        # A key such as `vocab_file` is a path on the author's machine, or one out of the folder.
        settings = {
            key: value
            for key, value in Config.read(directory / SETTINGS).values.items()
            if key not in ("chat_template", "vocab", "merges")
            and not key.endswith(("_file", "_files"))
        }
        sources[SETTINGS] = json.dumps(settings).encode()
    config = Config.read(directory / files.CONFIG)
    choice = {key: config.text(key) for key in _KEYS_THAT_CHOOSE_THE_CLASS if key in config}
    return sources | {files.CONFIG: json.dumps(choice).encode()}


def _converted(directory: Path) -> tokenizer_cache.Entry:
    sources = read_sources(directory)
    key = _digest(sources)
    entry = tokenizer_cache.find(key)
    return entry or tokenizer_cache.store(key, _convert_in_subprocess(sources, directory))


def _vocabulary_files(present: set[str], directory: Path) -> list[str]:
    if files.TOKENIZER in present:
        return [files.TOKENIZER]
    forms = [form for form in ([SENTENCEPIECE], VOCABULARY_AND_MERGES) if present.issuperset(form)]
    if forms:
        return [name for form in forms for name in form]
    if TEKKEN in present:
        return [TEKKEN]
    raise UserError(
        f"{directory} has no {files.TOKENIZER}, no {SENTENCEPIECE}, no {TEKKEN}, and no pair of "
        f"{' and '.join(VOCABULARY_AND_MERGES)}; copy the tokenizer from the original model"
    )


def _read(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from error
    files.refuse_lfs_pointer(path)
    if path.name == SENTENCEPIECE:
        return content
    return content.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")


def _digest(sources: Sources) -> str:
    """Of the files, and of the code that converts them."""
    digest = blake2b(Path(tokenizer_conversion.__file__).read_bytes(), digest_size=16)
    digest.update(Path(tokenizer_tekken.__file__).read_bytes())
    digest.update(f"{version('transformers')} {version('tokenizers')}".encode())
    for name, content in sorted(sources.items()):
        digest.update(f"\n{name} {len(content)}\n".encode())
        digest.update(content)
    return digest.hexdigest()


def _convert_in_subprocess(sources: Sources, directory: Path) -> Converted:
    logger.info("Preparing the tokenizer, which later starts will reuse")
    # Without -P, Python would import from the working directory, which may be the model's.
    child = subprocess.run(
        [sys.executable, "-P", "-m", tokenizer_conversion.__name__],
        input=pickle.dumps((sources, directory)),
        capture_output=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        check=False,
    )
    if child.returncode != 0:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(
            f"Converting the tokenizer of {directory} ended with status {child.returncode} "
            f"({cause}); check that there is free memory, and that transformers can be imported"
        )
    answer = json.loads(child.stdout)
    if "error" in answer:
        raise UserError(answer["error"])
    return Converted(**answer)
