"""Tiny random models of every family and option, built by transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 75,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
SLIDING_FIRST = ["sliding_attention", "sliding_attention", "full_attention"]
CASES = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 80},
    ),
    "llama3-rope": ("llama", {**GROUPED, "rope_parameters": LLAMA3}),
    "linear-rope": ("llama", {"rope_parameters": LINEAR}),
    "mistral-window": ("mistral", {**GROUPED, "sliding_window": 9}),
    "mistral-no-window": ("mistral", {**GROUPED, "sliding_window": None}),
    "qwen2-window-off": ("qwen2", {**GROUPED, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2-window-on": (
        "qwen2",
        {**GROUPED, "sliding_window": 9, "max_window_layers": 1, "use_sliding_window": True},
    ),
    "gemma2": ("gemma2", {**GROUPED, "sliding_window": 9, "attn_logit_softcapping": 0.5}),
    "gemma2-listed-layers-no-caps": (
        "gemma2",
        {
            **GROUPED,
            "sliding_window": 9,
            "layer_types": SLIDING_FIRST,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
        },
    ),
    "neox-parallel": ("gpt_neox", {"hidden_size": 64}),
    "neox-sequential": (
        "gpt_neox",
        {"hidden_size": 64, "use_parallel_residual": False, "hidden_act": "gelu_fast"},
    ),
}


def save_random_model(directory, case, dtype=torch.float32):
    model_type, options = CASES[case]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.2 * torch.randn_like(parameter)).to(dtype))
    stored = AutoModelForCausalLM.from_config(config, dtype=dtype)
    stored.load_state_dict(model.state_dict())
    stored.save_pretrained(directory)
    return model
