"""Reads a repository that has vision or audio towers as if it held only the language model."""

import re
from typing import NamedTuple

from text_generation_server.checkpoint.config import Config


class Wrapper(NamedTuple):
    """A multimodal model that computes, for text, exactly what its language model does."""

    text_type: str
    """The `model_type` of the language model, where `text_config` does not give one."""
    text_class: str
    """transformers' class for a model of `text_type`."""
    towers: tuple[str, ...]
    """The modules beside the language model: encoders and their projectors."""


_LLAVA = ("vision_tower", "multi_modal_projector")
_GEMMA4 = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_IDEFICS3 = Wrapper("llama", "LlamaForCausalLM", ("vision_model", "connector"))
WRAPPERS = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen3_vl": Wrapper("qwen3", "Qwen3ForCausalLM", ("visual",)),
    "gemma3": Wrapper("gemma3_text", "Gemma3ForCausalLM", _LLAVA),
    "gemma3n": Wrapper("gemma3n_text", "Gemma3nForCausalLM", _GEMMA4),
    "gemma4": Wrapper("gemma4_text", "Gemma4ForCausalLM", _GEMMA4),
    "gemma4_unified": Wrapper("gemma4_unified_text", "Gemma4UnifiedForCausalLM", _GEMMA4),
    "kimi_k25": Wrapper("deepseek_v3", "DeepseekV3ForCausalLM", ("vision_tower", "mm_projector")),
    "lfm2_vl": Wrapper("lfm2", "Lfm2ForCausalLM", _LLAVA),
    "mistral3": Wrapper("mistral", "MistralForCausalLM", _LLAVA),
    "qwen3_5": Wrapper("qwen3_5_text", "Qwen3_5ForCausalLM", ("visual",)),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", ("visual",)),
}
"""By the outer `model_type`."""

# The language models that `text_config` may name in place of a wrapper's usual one.
_OTHER_TEXT_CLASSES = {"ministral3": "Ministral3ForCausalLM"}
# For text, M-RoPE is plain RoPE, and so these are the same models.
_SAME_FOR_TEXT = {"qwen3_vl_text": "qwen3"}

# These keys describe the whole repository, so the outer config's values take precedence.
_OUTER_KEYS = (
    "quantization_config",
    "compression_config",
    "quantization",
    "tie_word_embeddings",
    "dtype",
    "torch_dtype",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
# An adapter does not say which model it is for, so a tower is known by its name alone.
_TOWERS = {tower for wrapper in WRAPPERS.values() for tower in wrapper.towers}
# Some versions of transformers 5 save a fine-tuned Qwen3.5 with `language_model.` three times over,
# and with its tower inside the first.
_LANGUAGE = re.compile(r"(model\.)?(language_model\.|text_model\.)+(model\.)?")


def is_multimodal(config: Config) -> bool:
    return config.text("model_type", "") in WRAPPERS


def text_config(config: Config) -> Config:
    """The config that the language model would have in a repository of its own."""
    if not is_multimodal(config):
        return config
    inner = config.section("text_config")
    if inner is None:
        raise config.invalid("text_config", "the settings of the language model")
    if same := _SAME_FOR_TEXT.get(inner.text("model_type", "")):
        inner = inner.updated({"model_type": same})
    wrapper = WRAPPERS[config.model_type]
    defaults: dict[str, object] = {"model_type": wrapper.text_type}
    classes = _OTHER_TEXT_CLASSES | {wrapper.text_type: wrapper.text_class}
    if text_class := classes.get(inner.text("model_type", wrapper.text_type)):
        defaults |= {"architectures": [text_class]}
    missing = {key: value for key, value in defaults.items() if key not in inner}
    return inner.updated(
        missing | {key: config.values[key] for key in _OUTER_KEYS if key in config}
    )


def text_name(stored: str) -> str | None:
    """A tensor's or module's name in the language model alone, or None for a tower's."""
    prefix = _LANGUAGE.match(stored)
    rest = stored[prefix.end() :] if prefix else stored.removeprefix("model.")
    if rest.partition(".")[0] in _TOWERS:
        return None
    if prefix is None:
        return stored
    return rest if rest.startswith("lm_head") else f"model.{rest}"
