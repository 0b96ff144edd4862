"""The spellings of a config's RoPE settings, read as transformers 5's `rope_parameters`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loguru import logger

from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

FULL, SLIDING = "full_attention", "sliding_attention"

DEFAULT_BASE = 10_000.0
LENGTH = "max_position_embeddings"
ORIGINAL_LENGTH = "original_max_position_embeddings"

_FLAG_KINDS = ("linear", "dynamic")
_SECTIONS = ("rope_parameters", "rope_scaling")
_BASE, _FRACTION = "rope_theta", "partial_rotary_factor"
# Top-level keys of transformers 4.x, and their names in 5.x. Each family reads only its own.
_OLD_KEYS = {
    "rope_theta": _BASE,
    "rotary_emb_base": _BASE,
    "rope_local_base_freq": _BASE,
    "partial_rotary_factor": _FRACTION,
    "rotary_pct": _FRACTION,
}
_OLD_KEYS_BY_FAMILY = {
    "gpt_neox": ("rotary_emb_base", "rotary_pct"),
    "phi3": ("rope_theta", "partial_rotary_factor"),
}
_PARTLY_ROTARY = {"gpt_neox": 0.25, "phi3": 1.0}
"""The families that can rotate only a fraction of a head, and their default fractions."""
_BY_LAYER_TYPE = "gemma3_text"

# The multimodal sections change nothing for text, and `finetuned` is a note by YaRN's authors.
_COMMON_KEYS = (
    *("rope_type", "type", _BASE, ORIGINAL_LENGTH),
    *("mrope_section", "mrope_interleaved", "finetuned"),
)
_KEYS_BY_KIND = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}


def settings_of(config: Config, layer_type: str) -> dict[str, Any]:
    """`rope_type` is always there. Other keys are absent unless the config gives them."""
    family = config.text("model_type", "")
    merged: dict[str, Any] = {"rope_type": "default"}
    merged |= {
        _OLD_KEYS[old]: config.values[old] for old in _old_keys(family, layer_type) if old in config
    }
    for section in _sections(config, layer_type):
        merged |= {key: value for key, value in section.values.items() if key in section}
        merged["rope_type"] = section.text("rope_type", section.text("type", merged["rope_type"]))
    if family not in _PARTLY_ROTARY:
        merged.pop(_FRACTION, None)
    if ORIGINAL_LENGTH in config:  # Phi-3 keeps it outside, and there it wins.
        merged[ORIGINAL_LENGTH] = config.values[ORIGINAL_LENGTH]
    if merged["rope_type"] == "su" or (family == "phi3" and merged["rope_type"] == "yarn"):
        merged["rope_type"] = "longrope"  # Its two earlier names.
    return merged


def ignored(config: Config) -> Iterator[tuple[Config, str]]:
    """The keys that ask for other rotations than the model gets, each with the object it is in."""
    family = config.text("model_type", "")
    layer_types = (FULL, SLIDING) if family == _BY_LAYER_TYPE else (FULL,)
    defaults = {_BASE: DEFAULT_BASE, _FRACTION: _PARTLY_ROTARY.get(family, 1.0)}
    used = defaults | settings_of(config, FULL)
    own = {key for layer_type in layer_types for key in _old_keys(family, layer_type)}
    for old, new in _OLD_KEYS.items():
        if old in config and old not in own and config.values[old] != used[new]:
            yield config, old
    for layer_type in layer_types:
        used = defaults | settings_of(config, layer_type)
        if used["rope_type"] not in _KEYS_BY_KIND:
            continue  # The model refuses it.
        known = {*_COMMON_KEYS, *_KEYS_BY_KIND[used["rope_type"]]}
        neutral = {_FRACTION: used[_FRACTION], "factor": 1}
        for section in _sections(config, layer_type):
            for key, value in section.values.items():
                if key not in known and value not in (None, neutral.get(key)):
                    yield section, key
    if family != _BY_LAYER_TYPE:
        for section in filter(None, map(config.section, _SECTIONS)):
            if section.values.get(SLIDING) not in (None, section.values.get(FULL)):
                yield section, SLIDING


def _old_keys(family: str, layer_type: str) -> tuple[str, ...]:
    if layer_type == SLIDING:
        return ("rope_local_base_freq",)
    return _OLD_KEYS_BY_FAMILY.get(family, ("rope_theta",))


def override(config: Config, kind: str | None, factor: float | None) -> Config:
    """The config with the scaling of `--rope-scaling` and `--rope-factor` in place of its own.

    Layers with RoPE settings of their own for a sliding window keep them.
    """
    if kind is None and factor is None:
        return config
    kind, factor = kind or "linear", 1.0 if factor is None else factor
    if kind not in _FLAG_KINDS:
        raise UserError(f"--rope-scaling is {kind}; give {' or '.join(_FLAG_KINDS)}")
    if not 0 < factor < math.inf:
        raise UserError(f"--rope-factor is {factor:g}; give a finite number above 0")
    own = settings_of(config, FULL)
    if own["rope_type"] != "default":
        logger.warning(
            f"RoPE scaling {kind} by {factor:g} replaces the model's own, {own['rope_type']}"
        )
    parameters = {key: own[key] for key in (_BASE, _FRACTION) if key in own}
    parameters |= {"rope_type": kind, "factor": factor}
    if _is_by_layer_type(config.section("rope_parameters")):
        parameters = {FULL: parameters, SLIDING: settings_of(config, SLIDING)}
    changes: dict[str, Any] = {
        "rope_parameters": parameters,
        "rope_scaling": None,
        ORIGINAL_LENGTH: None,
    }
    if kind == "linear":  # A config's length includes linear scaling, but not dynamic.
        changes[LENGTH] = _stretched_length(config, factor)
    return replace(config, values={**config.values, **changes})


def _stretched_length(config: Config, factor: float) -> int | None:
    """The context of linear scaling by `factor`, in place of the config's own."""
    if LENGTH not in config:
        logger.warning(f"{config.origin} has no `{LENGTH}`, so its default is not scaled")
        return None
    own, trained = config.rope, config.number(LENGTH)
    if own.text("rope_type") == "linear":
        trained /= max(own.number("factor"), 1)
    elif own.text("rope_type") != "default":
        trained = own.number(ORIGINAL_LENGTH, trained)
    return int(min(trained * factor, 2**31 - 1))


def _sections(config: Config, layer_type: str) -> list[Config]:
    """The objects that speak of a layer type. One that names no type is for full attention."""
    found = []
    for section in filter(None, map(config.section, _SECTIONS)):
        if _is_by_layer_type(section):
            found.append(section.section(layer_type))
        elif layer_type == FULL:
            found.append(section)
    return [section for section in found if section is not None]


def _is_by_layer_type(section: Config | None) -> bool:
    return section is not None and (FULL in section or SLIDING in section)
