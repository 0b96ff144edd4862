"""The settings of `deepseek2` and `glm4moe`, which have DeepSeek-V3's experts."""

from text_generation_server.checkpoint.gguf import rope
from text_generation_server.checkpoint.gguf.keys import Keys
from text_generation_server.checkpoint.gguf.sizes import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    Factors,
    Shapes,
    Sizes,
    Values,
)
from text_generation_server.checkpoint.model_keys import SPLIT_KV_B
from text_generation_server.checkpoint.rope import LENGTH
from text_generation_server.utils.errors import UserError

_SIGMOID = 2
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def deepseek2(keys: Keys, factors: Factors, shapes: Shapes) -> tuple[Sizes, Values]:
    """Newer files give the absorbed form's sizes as the heads', and the source's under `_mla`."""
    ending = "_mla" if "attention.key_length_mla" in keys else ""
    key_size, value_size = (
        keys.size(f"attention.{name}_length{ending}", None, MAX_HEAD_SIZE)
        for name in ("key", "value")
    )
    for key in ("key_length", "value_length", "head_count_kv"):
        keys.skip(f"attention.{key}")
    rope_size = keys.size("rope.dimension_count", None, key_size - 1)
    parameters = rope.parameters(keys, rope_size, factors)
    if parameters["rope_type"] == "yarn" and (weight := 10 * keys.number(_LOG_MULTIPLIER, 0)):
        # The file has a tenth of `mscale_all_dim`, and llama.cpp takes `mscale` to be the same.
        parameters |= {"mscale": weight, "mscale_all_dim": weight}
    keys.require("attention.temperature_scale", 0, "in a DeepSeek-V3")
    sizes, config = _shared(keys, shapes, key_size)
    return sizes, config | {
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": key_size - rope_size,
        "v_head_dim": value_size,
        "rope_parameters": parameters,
        SPLIT_KV_B: "blk.0.attn_k_b.weight" in shapes,
    }


def glm4moe(keys: Keys, factors: Factors, shapes: Shapes) -> tuple[Sizes, Values]:
    head_size = keys.size("attention.key_length", None, MAX_HEAD_SIZE)
    keys.require("attention.value_length", head_size, "like the size of the keys")
    keys.skip("rope.dimension_sections")  # These are for images, and change nothing for text.
    sizes, config = _shared(keys, shapes, head_size)
    kv_heads = keys.size("attention.head_count_kv", sizes.heads, MAX_HEADS)
    return sizes._replace(kv_heads=kv_heads), config | {
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in shapes,
        "rope_parameters": rope.parameters(keys, head_size, factors),
    }


def _shared(keys: Keys, shapes: Shapes, head_size: int) -> tuple[Sizes, Values]:
    layers, draft_layers = keys.layer_counts()
    hidden, heads = (
        keys.size("embedding_length"),
        keys.size("attention.head_count", None, MAX_HEADS),
    )
    keys.skip("vocab_size")  # The embedding table has the last word.
    config = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": draft_layers,
        "num_attention_heads": heads,
        "intermediate_size": keys.size("feed_forward_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        LENGTH: keys.size("context_length"),
        **_moe(keys, shapes),
    }
    sizes = Sizes(hidden, layers, heads, heads, head_size, config["n_routed_experts"])
    return sizes._replace(draft_layers=draft_layers), config


def _moe(keys: Keys, shapes: Shapes) -> Values:
    """The converter names the scoring only if the source does, so the selection bias must tell."""
    keys.require("expert_gating_func", _SIGMOID, "(sigmoid), as DeepSeek-V2 is not supported")
    if not any(name.endswith(".exp_probs_b.bias") for name in shapes):
        raise UserError(
            f"{keys.origin} has no exp_probs_b, so it does not route as DeepSeek-V3 does; "
            "DeepSeek-V2 is not supported in GGUF, so use another model"
        )
    experts = keys.size("expert_count", None, MAX_EXPERTS)
    return {
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
        "n_routed_experts": experts,
        "n_shared_experts": keys.integer("expert_shared_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "num_experts_per_tok": keys.size("expert_used_count", None, experts),
        "n_group": keys.integer("expert_group_count", 0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1,
        "norm_topk_prob": "expert_weights_norm" in keys and keys.flag("expert_weights_norm"),
    }
