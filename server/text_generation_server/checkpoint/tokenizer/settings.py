"""Reads a checkpoint's chat templates and generation settings, none of which changes the ids."""

from pathlib import Path
from typing import Literal, NamedTuple

from loguru import logger

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.tokenizer.sources import TOKENIZER_CONFIG, read_file
from text_generation_server.utils.errors import UserError

DEFAULT_TEMPLATE = "default"
GENERATION_CONFIG = "generation_config.json"

_U32_LIMIT = 2**32

# The lowest and the highest value of each sampling default. The router accepts all between them.
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


class ChatTemplates(NamedTuple):
    by_name: dict[str, str]
    origin: Literal["template_files", "tokenizer_config", "processor_config"]
    """The router needs this to rank them against `--tokenizer-config-path`."""


def chat_templates(directory: Path) -> ChatTemplates:
    """The templates of the first place that has any."""
    configured = _embedded_templates(directory / TOKENIZER_CONFIG)
    own = _jinja_files(directory) or _embedded_templates(directory / "chat_template.json")
    if own is not None:
        return ChatTemplates(own, "template_files")
    if configured is not None:
        return ChatTemplates(configured, "tokenizer_config")
    last = _embedded_templates(directory / "processor_config.json")
    return ChatTemplates(last or {}, "processor_config")


def eos_token_ids(directory: Path) -> list[int]:
    """The ids that end a generation, from the first file that names any."""
    for name in (GENERATION_CONFIG, files.CONFIG):
        config = Config.read_if_present(directory / name)
        if "eos_token_id" not in config:
            config = config.section("text_config") or config
        if (value := config.values.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(type(each) is int and 0 <= each < _U32_LIMIT for each in ids):
                raise config.invalid("eos_token_id", "a token id or a list of them")
            return ids
    return []


def sampling_defaults(directory: Path) -> dict[str, float]:
    """The model's recommended sampling parameters. A bad one is no reason not to serve it."""
    config = Config.read_if_present(directory / GENERATION_CONFIG)
    defaults: dict[str, float] = {}
    for name, (lowest, highest) in _SAMPLING_RANGES.items():
        if name not in config:
            continue
        try:
            value = config.integer(name) if name == "top_k" else config.number(name)
            if not lowest <= value <= highest:
                raise config.invalid(name, f"from {lowest} to {highest}")
            defaults[name] = value
        except UserError as error:
            logger.warning(f"A sampling default is ignored: {error}")
    if config.values.get("suppress_tokens"):
        logger.warning(
            f"`suppress_tokens` in {config.origin} is ignored, so those may be generated"
        )
    # A file without `do_sample` recommends nothing, although transformers is then greedy too.
    if config.values.get("do_sample") is False:
        defaults["temperature"] = 0
    return defaults


def model_max_length(directory: Path) -> int | None:
    """None for no limit, which files write as 10^30, `Infinity` or a number below 1."""
    config = Config.read_if_present(directory / TOKENIZER_CONFIG)
    if (length := config.values.get("model_max_length")) is None:
        return None
    if type(length) not in (int, float):
        raise config.invalid("model_max_length", "a number")
    return int(length) if 1 <= length < _U32_LIMIT else None


def _jinja_files(directory: Path) -> dict[str, str]:
    paths = {DEFAULT_TEMPLATE: directory / "chat_template.jinja"}
    if (folder := directory / files.NAMED_TEMPLATES).is_dir():
        try:
            paths |= {
                path.stem: path for path in sorted(folder.iterdir()) if path.suffix == ".jinja"
            }
        except OSError as error:
            raise UserError(f"Cannot list {folder}: {error.strerror}") from error
    return {name: _read_text(path) for name, path in paths.items() if path.exists()}


def _read_text(path: Path) -> str:
    try:
        return read_file(path).decode()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; restore it from the original model") from error


def _embedded_templates(path: Path) -> dict[str, str] | None:
    """A JSON file's `chat_template`: one template, a list of named ones, or an object of them."""
    value = Config.read_if_present(path).values.get("chat_template")
    if value is None:
        return None
    try:
        if isinstance(value, list):
            value = {each["name"]: each["template"] for each in value}
        templates = value if isinstance(value, dict) else {DEFAULT_TEMPLATE: value}
        # This fails unless all are strings, with no unpaired surrogate from a JSON escape.
        "".join([*templates, *templates.values()]).encode()
    except (KeyError, TypeError, UnicodeEncodeError) as error:
        raise UserError(
            f"`chat_template` in {path} must be text, or a list of objects with a `name` and a "
            "`template`; restore the file from the original model"
        ) from error
    return templates
