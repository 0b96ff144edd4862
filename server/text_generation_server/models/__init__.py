"""The model families. Each is imported when used, so that checking a config needs no torch."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from text_generation_server.errors import UserError
from text_generation_server.sharding.cuts import require_workable

if TYPE_CHECKING:
    from text_generation_server.backends.base import Backend
    from text_generation_server.checkpoint import Checkpoint, Config
    from text_generation_server.models.decoder import Decoder

# By the `model_type` of their configs.
_FAMILIES = {
    "gemma2": "gemma2:Gemma2",
    "gpt_neox": "gpt_neox:GptNeox",
    "llama": "llama:Llama",
    "mistral": "llama:Mistral",
    "qwen2": "llama:Qwen2",
}


def require_supported(config: Config) -> None:
    if config.model_type not in _FAMILIES:
        raise UserError(
            f"The architecture {config.model_type!r} is not supported; "
            f"use a model of type {', '.join(_FAMILIES)}"
        )


def describe_model(checkpoint: Checkpoint, backend: Backend) -> Decoder:
    """The model without its weights, for those who read a block at a time."""
    require_supported(checkpoint.config)
    require_workable(checkpoint.config, backend.group.size, checkpoint.is_quantized)
    family: type[Decoder] = resolve_name(f"{__name__}.{_FAMILIES[checkpoint.config.model_type]}")
    return family(checkpoint, backend)


def load_model(checkpoint: Checkpoint, backend: Backend) -> Decoder:
    model = describe_model(checkpoint, backend)
    model.load_weights()
    checkpoint.check_all_read()
    backend.finish_loading([block.attention for block in model.blocks])
    return model
