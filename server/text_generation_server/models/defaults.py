"""What each family's settings are where `config.json` leaves them out, as in transformers."""

from dataclasses import replace
from typing import Any

from text_generation_server.checkpoint.config import Config

_NULL_MEANS_NONE = {
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_key_value_heads",
    "sliding_window",
}


def _sizes(vocab: int, hidden: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


_LLAMA = _sizes(32_000, 4096, 11_008, 32, 32) | {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14_336,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    **_sizes(151_936, 4096, 22_016, 32, 32),
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
_GEMMA = _sizes(256_000, 3072, 24_576, 28, 16) | {
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "num_key_value_heads": 16,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    **_sizes(256_000, 2304, 9216, 26, 8),
    "hidden_activation": "gelu_pytorch_tanh",
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}

DEFAULTS = {
    "gemma": _GEMMA | {"hidden_act": "gelu_pytorch_tanh"},
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": {
        **_GEMMA2,
        "max_position_embeddings": 131_072,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
    },
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "n_embd": 768,
        "n_head": 12,
        "n_layer": 12,
        "n_positions": 1024,
        "vocab_size": 50_257,
    },
    "gpt_neox": {
        **_sizes(50_432, 6144, 24_576, 44, 64),
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "rotary_pct": 0.25,
        "tie_word_embeddings": False,
        "use_parallel_residual": True,
    },
    "llama": _LLAMA,
    "ministral": _MISTRAL,
    "mistral": _MISTRAL,
    "mixtral": {
        **_MISTRAL,
        "num_experts_per_tok": 2,
        "num_local_experts": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    "phi3": {
        **_LLAMA,
        **_sizes(32_064, 3072, 8192, 32, 32),
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    "qwen2": _QWEN | {"max_window_layers": 28},
    "qwen3": _QWEN | {"head_dim": 128, "max_window_layers": 28},
    "qwen3_moe": {
        **_QWEN,
        **_sizes(151_936, 2048, 6144, 24, 32),
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    },
    "smollm3": {
        **_LLAMA,
        **_sizes(128_256, 2048, 11_008, 36, 16),
        "max_position_embeddings": 32_768,
        "no_rope_layer_interval": 4,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
}


def with_defaults(config: Config) -> Config:
    given = {
        key: value
        for key, value in config.values.items()
        if value is not None or key in _NULL_MEANS_NONE
    }
    return replace(config, values=DEFAULTS[config.model_type] | given)
