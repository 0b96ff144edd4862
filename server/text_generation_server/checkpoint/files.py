"""Which of a repository's files matter, judging by their names.

Index files are never read. Converters copy them from the source model, so they often name files
and tensors that do not exist; the safetensors headers are the truth.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from text_generation_server.errors import UserError

CONFIG = "config.json"
MODEL_CARD = "README.md"
TOKENIZER = "tokenizer.json"
_TEXT_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "generation_config.json",
)
NAMED_TEMPLATES = "additional_chat_templates"
OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")

# Left by exllamav2's converter, whose working directory is sometimes uploaded with the model.
_WORK_FILES = {"cal_data", "hidden_states", "input_states", "output_states"}
_SHARD = re.compile(r"(?P<stem>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})\.safetensors")


def list_names(directory: Path) -> set[str]:
    try:
        paths = [*directory.iterdir(), *directory.glob(f"{NAMED_TEMPLATES}/*")]
        return {path.relative_to(directory).as_posix() for path in paths if path.is_file()}
    except OSError as error:
        raise UserError(f"Cannot list {directory}: {error.strerror}") from error


def text_files(names: Iterable[str]) -> set[str]:
    """What turns text into tokens and ends a generation."""
    template = re.compile(rf"{NAMED_TEMPLATES}/[^/]+\.jinja")
    return {name for name in names if name in _TEXT_FILES or template.fullmatch(name)}


def weight_files(names: Iterable[str]) -> list[str]:
    weights = sorted(
        name
        for name in names
        if name.endswith(".safetensors")
        and name.removesuffix(".safetensors") not in _WORK_FILES
        and "/" not in name
        and not name.startswith(".")
    )
    # Mistral's repositories hold the model a second time, under other tensor names.
    return [name for name in weights if not name.startswith("consolidated")] or weights


def missing_shards(weights: Collection[str]) -> list[str]:
    """The absent members of series such as `model-00001-of-00003.safetensors`."""
    series: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, weights)):
        series.setdefault((match["stem"], int(match["count"])), set()).add(int(match["index"]))
    return [
        shard_name(stem, index, count)
        for (stem, count), present in series.items()
        if len(present) < count
        for index in range(1, count + 1)
        if index not in present
    ]


def shard_name(stem: str, index: int, count: int) -> str:
    return f"{stem}-{index:05}-of-{count:05}.safetensors"


def require_weights(names: Collection[str], place: str, remedy: str) -> list[str]:
    """The weights files among `names`, which must be a complete set."""
    weights = weight_files(names)
    if missing := missing_shards(weights):
        raise UserError(f"{place} lacks {', '.join(missing)}; fetch the whole checkpoint")
    if weights:
        return weights
    if others := sorted(name for name in names if name.endswith((".bin", ".pt", ".pth", ".gguf"))):
        remedy = f"{others[0]} cannot be loaded, so use a copy of the model in safetensors"
    raise UserError(f"{place} has no weights in .safetensors files; {remedy}")
