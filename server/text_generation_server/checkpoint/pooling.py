"""Reads the files in which sentence-transformers says how hidden states become one vector."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast, get_args

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.config import Config, read_json
from text_generation_server.utils.errors import UserError

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Older releases have a flag for each mode, and join the modes' vectors in this order.
_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PACKAGE = "sentence_transformers."
_MODULES = ("Transformer", "Pooling", "Normalize")
# With these, the package tokenizes or runs the model otherwise than its own files say.
_OVERRIDES = ("processing_kwargs", "query_expansion", "config_args", "config_kwargs")


@dataclass(frozen=True)
class PoolingSettings:
    modes: tuple[PoolingMode, ...] = ()
    """Their vectors are joined end to end. It is empty if the files name none."""
    normalizes: bool = False
    max_length: int | None = None
    """The longest input that the model was trained for."""
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""


def read_pooling(directory: Path) -> PoolingSettings:
    """Raises for a module that is not computed here, since the vectors would be wrong."""
    text = Config.read_if_present(directory / files.SENTENCE_CONFIG)
    _check_plain_text(text)
    model = Config.read_if_present(directory / files.PROMPTS_CONFIG)
    if "truncate_dim" in model:
        raise model.invalid("truncate_dim", "removed: a request asks for fewer with `dimensions`")
    named = model.section("prompts") or Config({})
    prompts = {name: named.text(name, "") for name in named.values}
    default = model.text("default_prompt_name", "")
    if default and default not in prompts:
        raise model.invalid("default_prompt_name", "one of `prompts`")
    settings = PoolingSettings(
        max_length=text.size("max_seq_length") if "max_seq_length" in text else None,
        lowercases=text.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
    )
    folders = _module_folders(directory)
    if "Pooling" not in folders:
        return settings
    pooling = Config.read(directory / folders["Pooling"] / files.CONFIG)
    modes = _modes(pooling)
    has_prompts = any(prompts.values())
    if has_prompts and modes != ("lasttoken",) and not pooling.flag("include_prompt", True):
        raise pooling.invalid("include_prompt", "true: a prompt's tokens are always pooled")
    return replace(settings, modes=modes, normalizes="Normalize" in folders)


def _check_plain_text(settings: Config) -> None:
    if "message" in (settings.section("modality_config") or ()):
        raise UserError(
            f"{settings.origin} has `message` in `modality_config`, so the model expects each "
            "input inside its chat template, which is not supported; remove that entry, and send "
            "text with the template applied"
        )
    for key in _OVERRIDES:
        if settings.values.get(key):
            raise settings.invalid(key, "empty: it would be ignored, and the vectors be wrong")


def _module_folders(directory: Path) -> dict[str, str]:
    """The folder of each module, by the name of its class."""
    path = directory / files.MODULES
    entries = read_json(path) if path.exists() else []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{path} must hold a list of objects; restore it from the original model")
    folders: dict[str, str] = {}
    for module in (Config(entry, str(path)) for entry in entries):
        kind, folder = module.text("type"), module.text("path")
        name = kind.rpartition(".")[2]
        if not kind.startswith(_PACKAGE) or name not in _MODULES[len(folders) :][:1]:
            raise UserError(
                f"{path} has the module {kind}, but only {', '.join(_MODULES)} are supported, in "
                "that order; use a model without it"
            )
        if name == "Pooling" and not files.POOLING_FOLDER.fullmatch(folder):
            raise module.invalid("path", "a folder such as 1_Pooling")
        folders[name] = folder
    return folders


def _modes(pooling: Config) -> tuple[PoolingMode, ...]:
    if "pooling_mode" not in pooling:
        return tuple(mode for key, mode in _FLAGS.items() if pooling.flag(key, False)) or ("mean",)
    value = pooling.values["pooling_mode"]
    modes = value if isinstance(value, list) else [value]
    if not modes or not all(mode in get_args(PoolingMode) for mode in modes):
        raise pooling.invalid("pooling_mode", f"among {', '.join(get_args(PoolingMode))}")
    return cast(tuple[PoolingMode, ...], tuple(modes))
