"""The values that transformers gives to the keys which `config.json` leaves out.

transformers is asked only about model types, and never sees a checkpoint's config. Its validation
refuses many configs that we serve, such as those with `4096.0` for a size or with null values.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from inspect import signature
from typing import Any

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.transformers_call import Sources, cached_call
from text_generation_server.utils.errors import UserError

DEFAULT_ROPE = "default_rope_parameters"
"""The key of the default `rope_parameters`, whose base serves a config that gives none."""

ALIASES = {"kimi_k2": "deepseek_v3"}
"""Model types that transformers knows by another name."""

# For these keys null turns a feature off. For all others it asks for the default.
_NULLABLE = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_key_value_heads",
    "q_lora_rank",
    "sliding_window",
    "use_bidirectional_attention",
)


def with_defaults(config: Config, model_types: tuple[str, ...]) -> Config:
    """All `model_types` share one cache entry, so that only the very first start waits for it."""
    defaults = _load(model_types).get(ALIASES.get(config.model_type, config.model_type))
    if defaults is None:
        raise UserError(f"The installed transformers has no {config.model_type} model; upgrade it")
    given = {
        key: value for key, value in config.values.items() if key in config or key in _NULLABLE
    }
    return replace(config, values={**defaults, **given})


@cache
def _load(model_types: tuple[str, ...]) -> Mapping[str, Mapping[str, Any]]:
    sources = {"model_types": json.dumps(model_types).encode()}
    return dict(cached_call("configuration", _ask_transformers, sources))


def _ask_transformers(sources: Sources) -> dict[str, dict[str, Any]]:
    from transformers import CONFIG_MAPPING, AutoConfig

    defaults = {}
    for model_type in filter(CONFIG_MAPPING.__contains__, json.loads(sources["model_types"])):
        config = AutoConfig.for_model(model_type)
        # Use the constructor's defaults. The attributes also hold values that were derived from
        # the default sizes, such as `head_dim`, and those would be wrong for other sizes.
        defaults[model_type] = {
            name: parameter.default
            for name, parameter in signature(type(config)).parameters.items()
            if isinstance(parameter.default, int | float | str)
        } | {DEFAULT_ROPE: getattr(config, "rope_parameters", None)}
    return defaults
