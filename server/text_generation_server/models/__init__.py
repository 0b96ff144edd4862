"""The model families. Each is imported when used, so that checking a config needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from loguru import logger

from text_generation_server.checkpoint import model_keys
from text_generation_server.distributed.partition import require_workable
from text_generation_server.models.defaults import with_defaults
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.backends.base import Backend
    from text_generation_server.checkpoint import Checkpoint, Config
    from text_generation_server.checkpoint.lora.adapter import Adapter
    from text_generation_server.models.decoder import Decoder

# By the `model_type` of their configs.
_FAMILIES = {
    "gemma": "gemma:Gemma",
    "gemma2": "gemma:Gemma2",
    "gemma3_text": "gemma:Gemma3",
    "gpt_neox": "gpt_neox:GptNeox",
    "llama": "llama:Llama",
    "ministral": "mistral:Mistral",
    "mistral": "mistral:Mistral",
    "mixtral": "mistral:Mixtral",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen3": "qwen:Qwen3",
    "qwen3_moe": "qwen:Qwen3Moe",
}


def require_supported(config: Config, shards: int = 1, is_quantized: bool = False) -> None:
    if config.model_type not in _FAMILIES:
        raise UserError(
            f"The architecture {config.model_type!r} is not supported; "
            f"use a model of type {', '.join(_FAMILIES)}"
        )
    model_keys.refuse_unsupported(config)
    require_workable(with_defaults(config), shards, is_quantized)


def describe_model(
    checkpoint: Checkpoint, backend: Backend, adapters: Sequence[Adapter] = ()
) -> Decoder:
    """The model without its weights, for those who read a block at a time."""
    require_supported(checkpoint.config, backend.group.size, checkpoint.is_quantized)
    family: type[Decoder] = resolve_name(f"{__name__}.{_FAMILIES[checkpoint.config.model_type]}")
    return family(checkpoint, with_defaults(checkpoint.config), backend, adapters)


def load_model(
    checkpoint: Checkpoint, backend: Backend, adapters: Sequence[Adapter] = ()
) -> Decoder:
    model = describe_model(checkpoint, backend, adapters)
    if adapters and checkpoint.has_rescaled_activations:
        logger.warning(
            "This checkpoint's quantizer rescaled its activations, so an adapter gives wrong "
            "answers unless it was trained on this very checkpoint; for one trained on the "
            "original, serve a copy from `quantize --format gptq --no-scaling`"
        )
    model.load_weights()
    checkpoint.check_all_read()
    for adapter in adapters:
        adapter.check_all_read()
    backend.finish_loading([block.attention for block in model.blocks])
    return model
