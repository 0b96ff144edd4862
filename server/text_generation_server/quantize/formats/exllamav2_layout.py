"""The names by which exllamav2 knows each family, in its config and its tensors."""

from typing import Any

from text_generation_server.quantize.formats.writer import NamedTensors

CLASSES = {
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
"""transformers' class for each of our families that exllamav2 has. It runs any other as Llama."""

# exllamav2 looks for these only at the top of a config, and transformers for some of them.
_OUTER_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype"),
    *("sliding_window_pattern", "final_logit_softcapping", "tie_word_embeddings"),
    "attention_bias",
)


def arrange(config: dict[str, Any], tensors: NamedTensors) -> tuple[dict[str, Any], NamedTensors]:
    if config["model_type"] == "gpt2":
        return config, ((name.removeprefix("transformer."), each) for name, each in tensors)
    if config["model_type"] != "gemma3_text":
        return config, tensors
    # exllamav2 knows Gemma 3 only as the multimodal class, and needs no vision tower for that.
    inner = {key: value for key, value in config.items() if key != "quantization_config"}
    outer = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        **{key: config[key] for key in _OUTER_KEYS if key in config},
        "text_config": inner,
        "quantization_config": config["quantization_config"],
    }
    return outer, ((f"language_model.{name}", each) for name, each in tensors)
