"""Adds to a config the older names of settings that transformers 5 has renamed or leaves out.

exllamav2 does not know the new names, and silently uses defaults in their place. The values come
from the model as we built it, so they only repeat what the config already means.
"""

from typing import Any

from text_generation_server.checkpoint import Config, rope
from text_generation_server.checkpoint.defaults import with_defaults
from text_generation_server.layers import Attention, Decoder, Rope
from text_generation_server.models import FAMILIES
from text_generation_server.quantize.formats.exllamav2_layout import CLASSES

# A config may leave these at the family's default, as `text_config` does. exllamav2 has its own.
_DEFAULTED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", rope.LENGTH),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
)


def with_legacy_keys(config: Config, decoder: Decoder) -> dict[str, Any]:
    """The config's values. Those of a family that exllamav2 lacks are left as they are."""
    values, family = dict(config.values), config.model_type
    if family not in CLASSES:
        return values
    values["architectures"] = values.get("architectures") or [CLASSES[family]]
    complete = with_defaults(config, tuple(FAMILIES)).values
    defaulted = (*_DEFAULTED, "sliding_window") if family.startswith("gemma") else _DEFAULTED
    values |= {key: complete[key] for key in defaulted if key in complete}
    if isinstance(decoder.positions, Rope):
        values |= _rope_keys(family, decoder.positions)
    if family == "gemma3_text" and (period := full_attention_period(decoder)):
        values["sliding_window_pattern"] = period
    return values


def _rope_keys(family: str, main: Rope) -> dict[str, Any]:
    scaling = dict(main.parameters.values)
    keys = {key: scaling.pop(key) for key in (rope.THETA, rope.FRACTION) if key in scaling}
    if main.rope_type == "default":
        return keys
    scaling.pop("type", None)  # exllamav2 refuses `type` beside `rope_type`.
    if main.rope_type == "longrope":
        keys[rope.ORIGINAL_LENGTH] = int(main.original_positions)
        if family == "phi3":  # This is the form that its released configs have.
            scaling.pop(rope.ORIGINAL_LENGTH, None)
            scaling["type"] = scaling.pop("rope_type")
    elif main.rope_type in ("yarn", "llama3"):
        scaling.setdefault(rope.ORIGINAL_LENGTH, int(main.original_positions))
    return keys | {"rope_scaling": scaling}


def full_attention_period(decoder: Decoder) -> int | None:
    """The n for which every n-th layer, and no other, has no sliding window."""
    is_full = [layer.spec.window is None for layer in decoder.walk(Attention)]
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    is_regular = all(full == (number % period == 0) for number, full in enumerate(is_full, 1))
    return period if is_regular else None
