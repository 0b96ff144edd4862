"""Reads a repository that has a vision tower as if it held only the language model."""

import re

from text_generation_server.checkpoint.config import Config

# For each supported outer `model_type`, what its `text_config` may leave out.
_TEXT_DEFAULTS = {"gemma3": {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}}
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
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_LANGUAGE = re.compile(r"(model\.)?language_model\.(model\.)?")


def is_multimodal(config: Config) -> bool:
    return config.text("model_type", "") in _TEXT_DEFAULTS


def text_config(config: Config) -> Config:
    """The config that the language model would have in a repository of its own."""
    if not is_multimodal(config):
        return config
    inner = config.section("text_config")
    if inner is None:
        raise config.invalid("text_config", "the settings of the language model")
    defaults = _TEXT_DEFAULTS[config.model_type]
    missing = {key: value for key, value in defaults.items() if key not in inner}
    return inner.updated(
        missing | {key: config.values[key] for key in _OUTER_KEYS if key in config}
    )


def text_name(stored: str) -> str | None:
    """A tensor's or module's name in the language model alone, or None for a vision weight."""
    if _VISION.match(stored):
        return None
    if prefix := _LANGUAGE.match(stored):
        rest = stored[prefix.end() :]
        return rest if rest.startswith("lm_head") else f"model.{rest}"
    return stored
