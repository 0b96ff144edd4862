"""The repository that has a model's vision tower, and what every shard must know of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from text_generation_server.checkpoint import Config, files, multimodal
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.utils.errors import UserError
from text_generation_server.vision.families import FAMILIES, Gemma4, Qwen3Vl

# transformers' defaults, by the outer `model_type`.
_MROPE_SECTIONS = {"qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10], "qwen3_5_moe": [11, 11, 10]}
_DEEPSTACK_BLOCKS = [8, 16, 24]


class ImageSpec(NamedTuple):
    """What an image changes in the language model, besides the embeddings of its tokens."""

    mrope_section: Sequence[int] = ()
    """With M-RoPE, how many of the frequencies follow the time, the row and the column."""
    deepstack_blocks: int = 0
    """With DeepStack, the tower adds to the output of this many first blocks."""
    stand_in_id: int | None = None
    """The token whose per-layer embeddings an image's positions get."""


@dataclass(frozen=True)
class VisionSource:
    directory: Path
    config: Config
    """The whole repository's, and not only the language model's."""
    weights: Sequence[Path]

    @classmethod
    def open(cls, directory: Path, tensors: TensorFiles) -> VisionSource:
        """Raises with the reason if the repository has no tower that can be used."""
        config = Config.read(directory / files.CONFIG)
        if not multimodal.is_multimodal(config) or "vision_config" not in config:
            raise UserError(
                "the model has no vision tower; serve a vision model, or give a GGUF file or a "
                "quantized copy of one its source repository with --vision-model"
            )
        if config.model_type not in FAMILIES:
            raise UserError(
                f"the vision tower of {config.model_type} is not supported; serve a model of type "
                f"{', '.join(FAMILIES)}"
            )
        if not any((directory / name).exists() for name in files.PROCESSOR_CONFIGS):
            raise UserError(
                f"the model has no {files.PROCESSOR_CONFIGS[0]}; name its source repository with "
                "--vision-model"
            )
        return cls(directory, config, [file.path for file in tensors.recorded_files])

    @property
    def spec(self) -> ImageSpec:
        model_type, text = self.config.model_type, multimodal.text_config(self.config)
        if FAMILIES[model_type] is Gemma4:
            return ImageSpec(stand_in_id=self.config.values["text_config"].get("pad_token_id") or 0)
        if FAMILIES[model_type] is not Qwen3Vl:
            return ImageSpec()
        rope = text.section("rope_parameters") or text.section("rope_scaling") or Config({})
        blocks = self.config.values["vision_config"].get("deepstack_visual_indexes")
        return ImageSpec(
            rope.values.get("mrope_section") or _MROPE_SECTIONS[model_type],
            len(_DEEPSTACK_BLOCKS if blocks is None else blocks) if model_type == "qwen3_vl" else 0,
        )
