"""The model families, by the `model_type` of their configs."""

from text_generation_server.backends.base import Backend
from text_generation_server.checkpoint import Checkpoint, Config
from text_generation_server.errors import UserError
from text_generation_server.models.decoder import Decoder
from text_generation_server.models.gemma2 import Gemma2
from text_generation_server.models.gpt_neox import GptNeox
from text_generation_server.models.llama import Llama, Mistral, Qwen2

__all__ = ["Decoder", "load_model", "require_supported"]

_FAMILIES: dict[str, type[Decoder]] = {
    "gemma2": Gemma2,
    "gpt_neox": GptNeox,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
}


def require_supported(config: Config) -> None:
    if config.model_type not in _FAMILIES:
        raise UserError(
            f"The architecture {config.model_type!r} is not supported; "
            f"use a model of type {', '.join(_FAMILIES)}"
        )


def load_model(checkpoint: Checkpoint, backend: Backend) -> Decoder:
    require_supported(checkpoint.config)
    model = _FAMILIES[checkpoint.config.model_type](checkpoint, backend)
    checkpoint.check_all_read()
    return model
