"""The spellings of a config's RoPE settings, read as transformers 5's `rope_parameters`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loguru import logger

from text_generation_server.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

FULL, SLIDING = "full_attention", "sliding_attention"

_FLAG_KINDS = ("linear", "dynamic")
_LENGTH = "max_position_embeddings"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Top-level keys of transformers 4.x, and their names in 5.x. Later ones win.
_FRACTION_KEYS = dict.fromkeys(("partial_rotary_factor", "rotary_pct"), "partial_rotary_factor")
_TOP_LEVEL_KEYS = {
    FULL: _FRACTION_KEYS | {"rope_theta": "rope_theta", "rotary_emb_base": "rope_theta"},
    SLIDING: _FRACTION_KEYS | {"rope_local_base_freq": "rope_theta"},
}


def settings_of(config: Config, layer_type: str) -> dict[str, Any]:
    """`rope_type` is always there. Other keys are absent unless the config gives them."""
    merged: dict[str, Any] = {"rope_type": "default"}
    merged |= {
        new: config.values[old] for old, new in _TOP_LEVEL_KEYS[layer_type].items() if old in config
    }
    for section in _sections(config, layer_type):
        merged |= {key: value for key, value in section.values.items() if key in section}
        merged["rope_type"] = section.text("rope_type", section.text("type", merged["rope_type"]))
    if _ORIGINAL_LENGTH in config:  # Phi-3 keeps it outside, and there it wins.
        merged[_ORIGINAL_LENGTH] = config.values[_ORIGINAL_LENGTH]
    is_phi3 = config.values.get("model_type") == "phi3"
    if merged["rope_type"] == "su" or (is_phi3 and merged["rope_type"] == "yarn"):
        merged["rope_type"] = "longrope"  # Its two earlier names.
    return merged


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
    parameters = {key: own[key] for key in _TOP_LEVEL_KEYS[FULL].values() if key in own}
    parameters |= {"rope_type": kind, "factor": factor}
    if _is_by_layer_type(config.section("rope_parameters")):
        parameters = {FULL: parameters, SLIDING: settings_of(config, SLIDING)}
    changes: dict[str, Any] = {
        "rope_parameters": parameters,
        "rope_scaling": None,
        _ORIGINAL_LENGTH: None,
    }
    if kind == "linear":  # A config's length includes linear scaling, but not dynamic.
        changes[_LENGTH] = _stretched_length(config, factor)
    return replace(config, values={**config.values, **changes})


def _stretched_length(config: Config, factor: float) -> int | None:
    """The context of linear scaling by `factor`, in place of the config's own."""
    if _LENGTH not in config:
        logger.warning(f"{config.origin} has no `{_LENGTH}`, so its default is not scaled")
        return None
    own, trained = config.rope, config.number(_LENGTH)
    if own.text("rope_type") == "linear":
        trained /= max(own.number("factor"), 1)
    elif own.text("rope_type") != "default":
        trained = own.number(_ORIGINAL_LENGTH, trained)
    return int(min(trained * factor, 2**31 - 1))


def _sections(config: Config, layer_type: str) -> list[Config]:
    """The objects that speak of a layer type. One that names no type is for full attention."""
    found = []
    for section in filter(None, map(config.section, ("rope_parameters", "rope_scaling"))):
        if _is_by_layer_type(section):
            found.append(section.section(layer_type))
        elif layer_type == FULL:
            found.append(section)
    return [section for section in found if section is not None]


def _is_by_layer_type(section: Config | None) -> bool:
    return section is not None and (FULL in section or SLIDING in section)
