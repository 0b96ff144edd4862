"""What differs between llama.cpp's architectures: their tensors' names and their rows' order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from text_generation_server.utils.errors import UserError

QKV = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    """transformers' class for the model."""
    modules: Mapping[str, str]
    """The name in transformers of each module outside the layers."""
    layers: str
    """What stands for `blk` in transformers."""
    layer_modules: Mapping[str, str]
    pairs_rotated_rows: bool = False
    """Whether the converter moved rows j and j + size / 2 of each Q and K head to 2j and 2j + 1."""
    separates_qkv: bool = False
    """Whether it turned the query, key and value of each head in turn into all Q, K, then V."""
    transposes: bool = False
    """Whether it transposed the layers' matrices, which are `Conv1D`s in transformers."""
    norm_shift: float = 0.0
    """What it added to the weight of every norm."""
    layer_tensors: Mapping[str, str] = field(default_factory=dict)
    """The whole names of a layer's tensors that are no module's weight or bias in transformers."""
    is_recurrent: bool = False
    """Whether some layers are, in which case `recurrent_naming.py` sees each tensor first."""


_LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    },
)
_ROUTER = {"ffn_gate_inp": "mlp.gate"}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_POST_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_SECOND_NORM = {"post_attention_norm": "post_attention_layernorm"}
_SHARED_EXPERTS = {
    f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")
}
_SELECTION_BIAS = {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
_LATENT = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
}
_MERGED = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def _like_llama(model_type: str, name: str, *changes: Mapping[str, str]) -> Architecture:
    modules = dict(_LLAMA.layer_modules)
    for change in changes:
        modules |= change
    class_name = f"{name}ForCausalLM"
    return replace(_LLAMA, model_type=model_type, class_name=class_name, layer_modules=modules)


def _like_qwen35(model_type: str, name: str, *changes: Mapping[str, str]) -> Architecture:
    architecture = _like_llama(model_type, name, _SECOND_NORM, _QK_NORMS, *changes)
    return replace(architecture, norm_shift=1, is_recurrent=True)


_QWEN_MOE = {
    **_ROUTER,
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_LFM2 = replace(
    _like_llama(
        "lfm2",
        "Lfm2",
        {
            "attn_norm": "operator_norm",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "attn_output": "self_attn.out_proj",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.conv": "conv.conv",
            "shortconv.out_proj": "conv.out_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_up": "feed_forward.w3",
            "ffn_down": "feed_forward.w2",
            "ffn_gate_inp": "feed_forward.gate",
        },
    ),
    modules={
        **_LLAMA.modules,
        **dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm"),
    },
    layer_tensors={"exp_probs_b.bias": "feed_forward.expert_bias"},
    is_recurrent=True,
)

ARCHITECTURES = {
    "deepseek2": replace(
        _like_llama("deepseek_v3", "DeepseekV3", _LATENT, _ROUTER, _SHARED_EXPERTS),
        layer_tensors=_SELECTION_BIAS,
    ),
    "gemma": replace(_like_llama("gemma", "Gemma"), norm_shift=1),
    "gemma2": replace(_like_llama("gemma2", "Gemma2", _POST_NORMS), norm_shift=1),
    "gemma3": replace(_like_llama("gemma3_text", "Gemma3", _POST_NORMS, _QK_NORMS), norm_shift=1),
    "gemma4": replace(
        _like_llama("gemma4_text", "Gemma4", _POST_NORMS, _QK_NORMS, _GEMMA4),
        modules={
            **_LLAMA.modules,
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
        },
        layer_tensors={
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            # In NVFP4 the converter has multiplied this by each down projection's own scale.
            "ffn_down_exps.scale": "router.per_expert_scale",
        },
    ),
    "glm4moe": replace(
        _like_llama("glm4_moe", "Glm4Moe", _SECOND_NORM, _QK_NORMS, _ROUTER, _SHARED_EXPERTS),
        layer_tensors=_SELECTION_BIAS,
    ),
    "gpt-oss": replace(
        _like_llama("gpt_oss", "GptOss", _SECOND_NORM, {"ffn_gate_inp": "mlp.router"}),
        layer_tensors={"attn_sinks.weight": "self_attn.sinks"},
    ),
    "gpt2": Architecture(
        "gpt2",
        "GPT2LMHeadModel",
        {
            "token_embd": "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        "transformer.h",
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        transposes=True,
    ),
    "gptneox": Architecture(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        {
            "token_embd": "gpt_neox.embed_in",
            "output_norm": "gpt_neox.final_layer_norm",
            "output": "embed_out",
        },
        "gpt_neox.layers",
        {
            "attn_norm": "input_layernorm",
            "attn_qkv": "attention.query_key_value",
            "attn_output": "attention.dense",
            "ffn_norm": "post_attention_layernorm",
            "ffn_up": "mlp.dense_h_to_4h",
            "ffn_down": "mlp.dense_4h_to_h",
        },
        separates_qkv=True,
    ),
    "lfm2": _LFM2,
    "lfm2moe": replace(_LFM2, model_type="lfm2_moe", class_name="Lfm2MoeForCausalLM"),
    "llama": replace(_LLAMA, pairs_rotated_rows=True),
    "mistral3": replace(_like_llama("ministral3", "Ministral3"), pairs_rotated_rows=True),
    "phi3": _like_llama("phi3", "Phi3", _MERGED),
    "qwen2": _like_llama("qwen2", "Qwen2"),
    "qwen3": _like_llama("qwen3", "Qwen3", _QK_NORMS),
    "qwen35": _like_qwen35("qwen3_5_text", "Qwen3_5"),
    "qwen35moe": _like_qwen35("qwen3_5_moe_text", "Qwen3_5Moe", _QWEN_MOE),
    "qwen3moe": _like_llama("qwen3_moe", "Qwen3Moe", _QK_NORMS, _ROUTER),
    "qwen3next": _like_qwen35("qwen3_next", "Qwen3Next", _QWEN_MOE),
    "qwen3vl": _like_llama("qwen3", "Qwen3", _QK_NORMS),
    "smollm3": replace(_like_llama("smollm3", "SmolLM3"), pairs_rotated_rows=True),
}
"""By `general.architecture`."""

MIXTRAL = replace(_like_llama("mixtral", "Mixtral", _ROUTER), pairs_rotated_rows=True)
"""A `llama` that has experts."""


def find(name: str, origin: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise UserError(
            f"The architecture {name!r} of {origin} is not supported; "
            f"use a GGUF model of type {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]
