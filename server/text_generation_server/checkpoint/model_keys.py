"""Keys of `config.json` that ask for arithmetic which the model's family does not have.

One that transformers obeys is refused. One that it ignores is ignored here too, with a warning.
Unknown keys pass silently, since tools leave many in a config and transformers reads none of them.
"""

import json
from collections.abc import Iterator

from text_generation_server.checkpoint import rope
from text_generation_server.checkpoint.config import Config

_DUAL_CHUNK = "dual_chunk_attention_config"

_REFUSED = {
    "use_bidirectional_attention": "false to generate text",
    "per_layer_config": "absent: layers with settings of their own are not supported",
    "spinquant_config": "absent: rotated weights need a transform at run time",
}

# Settings of other architectures, with the value at which each changes nothing.
_NEUTRAL_VALUES: dict[str, object] = {
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "routed_scaling_factor": 1,
    "scale_depth": None,
    "scale_emb": 1,
    "scoring_func": "softmax",
}
_OWN_KEYS = {
    "gemma2": ("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"),
    "gemma3_text": ("final_logit_softcapping", "query_pre_attn_scalar"),
    "smollm3": ("no_rope_layers",),
}
_WITHOUT_WINDOWS = ("gemma", "gpt2", "gpt_neox", "llama")
_WITH_ONE_LAYER_TYPE = (*_WITHOUT_WINDOWS, "mixtral", "phi3", "qwen3_moe")


def refuse_unsupported(config: Config) -> None:
    if not config.flag("is_causal", True):
        raise config.invalid("is_causal", "true to generate text; use a causal model")
    for key, expected in _REFUSED.items():
        if config.values.get(key):
            raise config.invalid(key, f"{expected}; use a model without it")
    context_limit(config)


def context_limit(config: Config) -> int | None:
    """The longest context for which dual chunk attention, if the model has it, is plain attention.

    Beyond one chunk it remaps positions, and beyond the original length it rescales the scores.
    """
    chunks = config.section(_DUAL_CHUNK)
    if chunks is None or not chunks.values:
        return None
    size = chunks.integer("chunk_size")
    lengths = {key: chunks.integer(key, size) for key in ("chunk_size", rope.ORIGINAL_LENGTH)}
    for key, length in lengths.items():
        if length <= 0:
            raise chunks.invalid(key, "positive")
    return min(lengths.values())


def warnings(config: Config) -> list[str]:
    found = [
        f"`{key}` in {place.origin} is {json.dumps(place.values[key])}, but is ignored in a "
        f"{config.model_type} model; if the model needs it, its answers will be wrong"
        for place, key in (*((config, key) for key in _ignored(config)), *rope.ignored(config))
    ]
    if limit := context_limit(config):
        found.append(
            f"`{_DUAL_CHUNK}` in {config.origin} is not supported, so the context is limited to "
            f"{limit} tokens, within which it changes nothing"
        )
    return found


def _ignored(config: Config) -> Iterator[str]:
    family = config.text("model_type", "")
    for key, neutral in _NEUTRAL_VALUES.items():
        if config.values.get(key) not in (None, neutral) and key not in _OWN_KEYS.get(family, ()):
            yield key
    if family in _WITHOUT_WINDOWS and _has_binding_window(config):
        yield "sliding_window"
    if family in _WITH_ONE_LAYER_TYPE:
        is_sliding = family not in _WITHOUT_WINDOWS and _has_binding_window(config)
        harmless = {rope.SLIDING} if is_sliding else {rope.FULL, rope.SLIDING}
        if not harmless.issuperset(config.texts("layer_types") or ()):
            yield "layer_types"


def _has_binding_window(config: Config) -> bool:
    """Whether the config asks for a window that is shorter than the context."""
    window, length = (config.values.get(key) for key in ("sliding_window", rope.LENGTH))
    is_on = config.values.get("use_sliding_window", config.model_type != "qwen3_moe")
    if not is_on or not isinstance(window, int) or window <= 0:
        return False
    return not isinstance(length, int) or window < length
