"""The settings of the architectures with recurrent layers: Qwen3.5, Qwen3-Next and LFM2."""

from text_generation_server.checkpoint.gguf import rope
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
from text_generation_server.checkpoint.model_keys import SEPARATE_PROJECTIONS
from text_generation_server.checkpoint.rope import FULL, LENGTH

_KV_HEADS, _RECURRENT = "attention.head_count_kv", "attention.recurrent_layers"
_EPSILON = "attention.layer_norm_rms_epsilon"
_SIGMOID = 2
_MAX_DELTA_SIZE = 1024
"""For a delta net's heads and their sizes, since each of their elements gets an entry in a list."""


def qwen35(keys: Keys, factors: Factors, _: Shapes) -> tuple[Sizes, Values]:
    layers, draft_layers = keys.layer_counts()
    blocks = layers + draft_layers
    is_linear = keys.layer_flags("full_attention_interval", blocks, period=4)
    if _RECURRENT in keys:
        is_linear = keys.layer_flags(_RECURRENT, blocks, period=0)
    keys.skip("rope.dimension_sections")  # They change nothing for text.
    sizes, config = _common(keys, factors, layers, keys.size(_KV_HEADS, None, MAX_HEADS))
    value_heads = keys.size("ssm.time_step_rank", None, _MAX_DELTA_SIZE)
    key_heads = keys.size("ssm.group_count")
    values = keys.size("ssm.inner_size", None, value_heads * _MAX_DELTA_SIZE)
    if value_heads % key_heads:
        raise keys.invalid("ssm.group_count", f"a divisor of {value_heads} value heads")
    config |= {
        "rms_norm_eps": keys.number(_EPSILON),
        "layer_types": ["linear_attention" if each else FULL for each in is_linear[:layers]],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size", None, _MAX_DELTA_SIZE),
        "linear_value_head_dim": values // value_heads,
    }
    if draft_layers:
        config["mtp_num_hidden_layers"] = draft_layers
    if sizes.experts:
        keys.skip("feed_forward_length")
        config["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length")
    else:
        config["intermediate_size"] = keys.size("feed_forward_length")
    # Q has a gate beside each head, and so the rows of twice as many.
    return sizes._replace(heads=2 * sizes.heads, draft_layers=draft_layers), config


def qwen3next(keys: Keys, factors: Factors, shapes: Shapes) -> tuple[Sizes, Values]:
    """Only early files keep z in one matrix with q, k and v, as transformers does."""
    sizes, config = qwen35(keys, factors, shapes)
    is_early = any(name.endswith(".ssm_in.weight") for name in shapes)
    return sizes, config | {SEPARATE_PROJECTIONS: not is_early}


def lfm2(keys: Keys, factors: Factors, shapes: Shapes) -> tuple[Sizes, Values]:
    """A layer without KV heads is a convolution."""
    layers = keys.size("block_count", None, MAX_LAYERS)
    kv_heads = keys.layer_sizes(_KV_HEADS, layers, minimum=0)
    if len(set(kv_heads) - {0}) != 1:
        raise keys.invalid(_KV_HEADS, "the same in every attention layer")
    keys.require("attention.sliding_window", 0, "in an LFM2")
    sizes, config = _common(keys, factors, layers, max(kv_heads))
    config |= {
        "norm_eps": keys.number(_EPSILON),
        "layer_types": [FULL if count else "conv" for count in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in shapes),
        "intermediate_size": keys.size("feed_forward_length"),
    }
    if not sizes.experts:
        return sizes, config | {"block_auto_adjust_ff_dim": False}
    keys.require("expert_gating_func", _SIGMOID, "for sigmoid routing")
    return sizes, config | {"num_dense_layers": keys.integer("leading_dense_block_count", 0)}


def _common(keys: Keys, factors: Factors, layers: int, kv_heads: int) -> tuple[Sizes, Values]:
    hidden = keys.size("embedding_length")
    heads = keys.size("attention.head_count", None, MAX_HEADS)
    head_size = keys.size("attention.key_length", hidden // heads, MAX_HEAD_SIZE)
    keys.require("attention.value_length", head_size, "like the size of the keys")
    keys.skip("vocab_size")  # The embedding table has the last word.
    config = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        LENGTH: keys.size("context_length"),
        "rope_parameters": rope.parameters(keys, head_size, factors),
    }
    is_dense = keys.architecture in ("qwen35", "lfm2")
    if experts := 0 if is_dense else keys.size("expert_count", None, MAX_EXPERTS):
        config |= {
            "num_experts": experts,
            "num_experts_per_tok": keys.size("expert_used_count", None, experts),
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        }
    return Sizes(hidden, layers, heads, kv_heads, head_size, experts), config
