"""Which of a repository's files matter, judging by their names.

An index only chooses among several sets of weights. Converters copy it from the source model, so it
often names files and tensors that do not exist; the weights files' own headers are the truth. So no
name that a repository supplies is ever followed out of its folder.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from text_generation_server.checkpoint.formats import SETTINGS_FILES, unsupported
from text_generation_server.utils.errors import UserError

SAFETENSORS, PICKLED = ".safetensors", ".bin"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODEL_CARD = "README.md"
TOKENIZER = "tokenizer.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
"""The settings of the image processor are the first, or a section of the second."""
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
OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "tekken.json")
MODULES = "modules.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
PROMPTS_CONFIG = "config_sentence_transformers.json"
POOLING_FOLDER = re.compile(r"\d+_Pooling")
"""These four are sentence-transformers'."""

_INDEXES = {SAFETENSORS: "model.safetensors.index.json", PICKLED: "pytorch_model.bin.index.json"}
_ADAPTER_WEIGHTS = (f"adapter_model{SAFETENSORS}", f"adapter_model{PICKLED}")
# exllamav2's converter writes these to a working directory, which is sometimes uploaded too.
_WORK_FILES = {"cal_data", "hidden_states", "input_states", "output_states"}
# Other .bin files are not weights: trainers save their arguments and optimizer state in them.
_PICKLED_WEIGHTS = re.compile(r"(pytorch_model(-\d+-of-\d+)?|gptq_model-[^/]+)\.bin")
_SHARD = re.compile(r"(?P<stem>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")
_LFS_POINTER = b"version https://git-lfs"
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Contents:
    """Selects, by name, the files that a model's or an adapter's repository must provide."""

    config: str
    small_files: Callable[[Collection[str]], set[str]]
    weight_files: Callable[[Iterable[str]], list[str]]
    weights_description: str

    def is_mistaken_adapter(self, names: Collection[str]) -> bool:
        return self.config not in names and ADAPTER_CONFIG in names

    def require_weights(self, names: Collection[str], place: str, remedy: str) -> list[str]:
        """The weights files among `names`, which must be a complete set."""
        weights = self.weight_files(names)
        if missing := missing_shards(weights):
            raise UserError(f"{place} lacks {some_of(missing)}; fetch the whole checkpoint")
        if weights:
            return weights
        others = sorted(name for name in names if name.endswith((".pt", ".pth")))
        if others:
            remedy = f"{others[0]} cannot be loaded, so use a copy in safetensors"
        raise UserError(f"{place} has no weights in {self.weights_description}; {remedy}")


def list_names(directory: Path) -> set[str]:
    try:
        paths = list(directory.iterdir())
        folders = [path for path in paths if is_needed_folder(path.name)]
        paths += [path for folder in folders for path in folder.glob("*")]
        return {path.relative_to(directory).as_posix() for path in paths if path.is_file()}
    except OSError as error:
        raise UserError(f"Cannot list {directory}: {error.strerror}") from error


def is_needed_folder(name: str) -> bool:
    return name == NAMED_TEMPLATES or bool(POOLING_FOLDER.fullmatch(name))


def text_files(names: Iterable[str]) -> set[str]:
    """Selects the tokenizer's files, the chat templates and the generation config."""
    template = re.compile(rf"{NAMED_TEMPLATES}/[^/]+\.jinja")
    return {name for name in names if name in _TEXT_FILES or template.fullmatch(name)}


def weight_files(names: Iterable[str]) -> list[str]:
    """A model's safetensors, or its pickles if it has none."""
    visible = sorted(name for name in names if "/" not in name and not name.startswith("."))
    safe = [
        name
        for name in visible
        if name.endswith(SAFETENSORS)
        and name.removesuffix(SAFETENSORS) not in _WORK_FILES
        and name not in _ADAPTER_WEIGHTS
    ]
    # Mistral's repositories hold the model a second time, under other tensor names.
    usual = [name for name in safe if not name.startswith("consolidated")]
    return usual or list(filter(_PICKLED_WEIGHTS.fullmatch, visible)) or safe


def index_file(names: Collection[str]) -> str | None:
    """The index, if there is one and the weights files may be more than one set."""
    weights = weight_files(names)
    sets = {_SHARD.sub(r"\g<stem>-of-\g<count>", name) for name in weights}
    index = _INDEXES[Path(weights[0]).suffix] if len(sets) > 1 else None
    return index if index in names else None


def missing_shards(weights: Collection[str]) -> list[str]:
    """The absent members of series such as `model-00001-of-00003.safetensors`."""
    series: dict[tuple[str, int, str], set[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, weights)):
        key = (match["stem"], int(match["count"]), match["suffix"])
        series.setdefault(key, set()).add(int(match["index"]))
    return [
        shard_name(stem, index, count, suffix)
        for (stem, count, suffix), present in series.items()
        if len(present) < count
        for index in range(1, count + 1)
        if index not in present
    ]


def shard_name(stem: str, index: int, count: int, suffix: str = SAFETENSORS) -> str:
    return f"{stem}-{index:05}-of-{count:05}{suffix}"


def some_of(names: list[str]) -> str:
    """Joins the first few names, for an error message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def refuse_broken_links(directory: Path, contents: Contents) -> None:
    """A snapshot that is copied or mounted without the Hub cache's blobs has only broken links."""
    names = list_names(directory)
    links = {path.name for path in directory.iterdir() if path.is_symlink()} - names
    needed = contents.small_files(names | links).union(contents.weight_files(names | links))
    if broken := sorted(links & needed):
        link = directory / broken[0]
        raise UserError(
            f"{link} is a link to {link.readlink()}, which is not there; "
            "copy the directory with `cp -rL`, or mount the link's target too"
        )


def _model_small_files(names: Collection[str]) -> set[str]:
    older = () if TOKENIZER in names else OLDER_TOKENIZER_FILES
    others = {CONFIG, ADAPTER_CONFIG, *SETTINGS_FILES, *unsupported.MARKER_FILES, *older}
    others.update(filter(None, [index_file(names)]))
    others.update((MODULES, SENTENCE_CONFIG, PROMPTS_CONFIG, *PROCESSOR_CONFIGS))
    others.update(filter(re.compile(f"{POOLING_FOLDER.pattern}/{CONFIG}").fullmatch, names))
    return text_files(names) | others.intersection(names)


def _adapter_weight_files(names: Iterable[str]) -> list[str]:
    return sorted(set(names).intersection(_ADAPTER_WEIGHTS), key=_ADAPTER_WEIGHTS.index)[:1]


MODEL = Contents(
    CONFIG, _model_small_files, weight_files, ".safetensors or pytorch_model.bin files"
)
ADAPTER = Contents(
    ADAPTER_CONFIG,
    {ADAPTER_CONFIG}.intersection,
    _adapter_weight_files,
    " or ".join(_ADAPTER_WEIGHTS),
)
