"""Translates a GGUF file's metadata into the `config.json` that transformers would have.

Where the converter drops a setting, this assumes what llama.cpp does. Keys of the architecture that
nothing here reads are passed on under `IGNORED`, to be warned about.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from text_generation_server.checkpoint.gguf import architectures, deepseek, gemma4, recurrent, rope
from text_generation_server.checkpoint.gguf.architectures import Architecture
from text_generation_server.checkpoint.gguf.keys import MAX_LAYERS, Keys
from text_generation_server.checkpoint.gguf.sizes import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    Factors,
    Shapes,
    Sizes,
    Values,
)
from text_generation_server.checkpoint.model_keys import IGNORED
from text_generation_server.checkpoint.rope import (
    FULL,
    LENGTH,
    ORIGINAL_LENGTH,
    SLIDING,
    TEMPERATURE,
)
from text_generation_server.utils.errors import UserError

_SOFTMAX = 1
# A key that we do not follow changes nothing if it has this value.
_NEUTRAL = {
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_count": 0,
    "expert_gating_func": _SOFTMAX,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "tensor_data_layout": "Meta AI original pth",
}
# The 27B models scale their queries by hidden size / heads. Only their depth tells them apart.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


class Settings(NamedTuple):
    architecture: Architecture
    sizes: Sizes
    config: Values
    """Without what only the tensors tell: the vocabulary's size, and whether the head is tied."""


def translate(
    metadata: Mapping[str, Any], factors: Factors, shapes: Shapes, origin: str
) -> Settings:
    _refuse_unsupported(metadata, origin)
    keys = Keys(metadata, origin)
    architecture = architectures.find(keys.architecture, origin)
    keys.require("attention.causal", True, "to generate text")
    sizes, config = _OWN_SETTINGS.get(keys.architecture, _common)(keys, factors, shapes)
    if keys.architecture == "llama" and sizes.experts:
        architecture = architectures.MIXTRAL
    config |= _FAMILIES.get(architecture.model_type, _nothing)(keys, sizes, config)
    if ignored := keys.unread(_NEUTRAL):
        config |= {IGNORED: ignored}
    names = {"model_type": architecture.model_type, "architectures": [architecture.class_name]}
    return Settings(architecture, sizes, names | config)


def _common(keys: Keys, factors: Factors, _: Shapes) -> tuple[Sizes, Values]:
    """For an architecture whose layers all have the same sizes."""
    sizes = _sizes(keys)
    keys.require("nextn_predict_layers", 0, "since layers for drafting are not supported")
    is_gpt2 = keys.architecture == "gpt2"
    return sizes, _gpt2(keys, sizes) if is_gpt2 else _with_rope(keys, sizes, factors)


def _refuse_unsupported(metadata: Mapping[str, Any], origin: str) -> None:
    if (kind := metadata.get("general.type", "model")) != "model" and isinstance(kind, str):
        remedy = "name a model's file"
        if kind == "adapter":
            remedy += ", and give the adapter in PEFT's format to --lora-adapters"
        raise UserError(f"{origin} is of type {kind!r}, and not a model; {remedy}")
    if rotation := next((key for key in metadata if key.startswith("prism.hadamard.")), None):
        raise UserError(
            f"{origin} has {rotation!r}: rotated weights need a transform at run time, "
            "which is not supported; use another conversion of the model"
        )


def _sizes(keys: Keys) -> Sizes:
    hidden, heads = (
        keys.size("embedding_length"),
        keys.size("attention.head_count", None, MAX_HEADS),
    )
    head_size = keys.size("attention.key_length", hidden // heads, MAX_HEAD_SIZE)
    for key in ("value_length", "key_length_swa", "value_length_swa"):
        keys.require(f"attention.{key}", head_size, "like the size of the other heads")
    has_experts = keys.architecture in ("gpt-oss", "qwen3moe") or (
        keys.architecture == "llama" and keys.integer("expert_count", 0)
    )
    keys.skip("vocab_size")  # The embedding table has the last word.
    return Sizes(
        hidden,
        keys.size("block_count", None, MAX_LAYERS),
        heads,
        keys.size("attention.head_count_kv", heads, MAX_HEADS),
        head_size,
        keys.size("expert_count", None, MAX_EXPERTS) if has_experts else 0,
    )


def _gpt2(keys: Keys, sizes: Sizes) -> Values:
    return {
        "n_embd": sizes.hidden,
        "n_layer": sizes.layers,
        "n_head": sizes.heads,
        "n_inner": keys.size("feed_forward_length"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


def _with_rope(keys: Keys, sizes: Sizes, factors: Factors) -> Values:
    """What all but GPT-2 share."""
    config = {
        "hidden_size": sizes.hidden,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "intermediate_size": keys.size("feed_forward_length"),
        LENGTH: keys.size("context_length"),
        "rope_parameters": rope.parameters(keys, sizes.head_size, factors),
    }
    if keys.architecture == "gptneox":
        return config
    return config | {
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
    }


def _nothing(keys: Keys, sizes: Sizes, config: Values) -> Values:
    return {}


def _gpt_neox(keys: Keys, sizes: Sizes, config: Values) -> Values:
    return {
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys.flag("use_parallel_residual"),
    }


def _mixtral(keys: Keys, sizes: Sizes, config: Values) -> Values:
    top_k = keys.size("expert_used_count", None, sizes.experts)
    return {"num_local_experts": sizes.experts, "num_experts_per_tok": top_k}


def _gpt_oss(keys: Keys, sizes: Sizes, config: Values) -> Values:
    parameters = config["rope_parameters"]
    keys.require("rope.freq_base_swa", parameters["rope_theta"], "in a gpt-oss")
    if parameters["rope_type"] == "yarn":  # Older files lack what the released models say.
        parameters = {"truncate": False} | parameters
    slides = keys.layer_flags("attention.sliding_window_pattern", sizes.layers, period=2)
    return _mixtral(keys, sizes, config) | {
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "sliding_window": keys.size("attention.sliding_window"),
        "layer_types": [SLIDING if each else FULL for each in slides],
        "rope_parameters": parameters,
    }


def _ministral3(keys: Keys, sizes: Sizes, config: Values) -> Values:
    parameters = {
        **config["rope_parameters"],
        TEMPERATURE: keys.number("attention.temperature_scale", 0),
        ORIGINAL_LENGTH: keys.integer("rope.scaling.original_context_length", 0) or config[LENGTH],
    }
    if parameters["rope_type"] == "yarn":  # The file lacks `mscale`, which llama.cpp takes for 1.
        all_dim = keys.number("rope.scaling.yarn_log_multiplier", 0)
        parameters |= {"mscale": 1, "mscale_all_dim": all_dim}
    return {"rope_parameters": parameters}


def _qwen3_moe(keys: Keys, sizes: Sizes, config: Values) -> Values:
    top_k = keys.size("expert_used_count", None, sizes.experts)
    size = keys.size("expert_feed_forward_length", config["intermediate_size"] // top_k)
    return {
        "num_experts": sizes.experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,
    }


def _phi3(keys: Keys, sizes: Sizes, config: Values) -> Values:
    return {
        "sliding_window": keys.integer("attention.sliding_window", 0) or None,
        # Phi-3 has a default for this key, which would override the one among the RoPE settings.
        ORIGINAL_LENGTH: config["rope_parameters"].get(ORIGINAL_LENGTH, config[LENGTH]),
    }


def _smollm3(keys: Keys, sizes: Sizes, config: Values) -> Values:
    has_rope = keys.layer_flags("attention.rope_pattern", sizes.layers, period=4)
    return {"no_rope_layers": list(map(int, has_rope))}


def _gemma2(keys: Keys, sizes: Sizes, config: Values) -> Values:
    keys.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"], "in a Gemma 2")
    return _gemma_attention(keys, sizes, window=4096, period=2) | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }


def _gemma3(keys: Keys, sizes: Sizes, config: Values) -> Values:
    sliding = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    return _gemma_attention(keys, sizes, window=0, period=6) | {
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: sliding},
    }


def _gemma_attention(keys: Keys, sizes: Sizes, window: int, period: int) -> Values:
    """`window` and `period` are the defaults. A window of 0 is none."""
    window = keys.integer("attention.sliding_window", window)
    slides = keys.layer_flags("attention.sliding_window_pattern", sizes.layers, period)
    is_27b = sizes.layers == _GEMMA_27B_LAYERS[keys.architecture]
    return {
        "sliding_window": window or None,
        "layer_types": [SLIDING if window and each else FULL for each in slides],
        "query_pre_attn_scalar": sizes.hidden // sizes.heads if is_27b else sizes.head_size,
    }


def _qwen3_vl(keys: Keys, factors: Factors, shapes: Shapes) -> tuple[Sizes, Values]:
    # These change nothing for text. For images they are read from the vision tower's repository.
    keys.skip("rope.dimension_sections")
    keys.skip("n_deepstack_layers")
    return _common(keys, factors, shapes)


# What takes the place of `_common`, by `general.architecture`.
_OWN_SETTINGS: dict[str, Callable[[Keys, Factors, Shapes], tuple[Sizes, Values]]] = {
    "deepseek2": deepseek.deepseek2,
    "gemma4": gemma4.settings,
    "glm4moe": deepseek.glm4moe,
    "lfm2": recurrent.lfm2,
    "lfm2moe": recurrent.lfm2,
    "qwen35": recurrent.qwen35,
    "qwen35moe": recurrent.qwen35,
    "qwen3next": recurrent.qwen3next,
    "qwen3vl": _qwen3_vl,
}

# What a `model_type` adds to the config so far.
_FAMILIES: dict[str, Callable[[Keys, Sizes, Values], Values]] = {
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gpt_neox": _gpt_neox,
    "gpt_oss": _gpt_oss,
    "ministral3": _ministral3,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen3_moe": _qwen3_moe,
    "smollm3": _smollm3,
}
