"""How each family writes an image into a prompt, and what its tower is given.

transformers' processors do this too, but most of them cannot be built without torchvision, which
they need for videos. The tests compare the two.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from text_generation_server.utils.errors import UserError

TokenText = Callable[[int], str | None]
Inputs = Mapping[str, Any]
"""What the image processor makes of one picture."""


class Layout(NamedTuple):
    text: str
    """What stands for the picture in the prompt."""
    grid_width: int = 0
    """With M-RoPE, the embeddings in one row of the picture."""


class Family(ABC):
    max_run_tokens = 0
    """The most consecutive embeddings, in a family whose images may attend in both directions."""
    spare_id: int | None = None
    """A special token that can hold an image's positions, if the tokenizer lacks the usual one."""
    cpu_max_pixels: int | None = None
    """A lower default than the processor's `size`, where that would take a CPU minutes a layer."""

    def __init__(self, config: Any, processor: Any, token: TokenText) -> None:
        """`config` and `processor` are transformers'. `token` gives the text of a token id."""
        self.config, self.processor, self._token = config, processor, token
        self.token_id: int = config.image_token_id
        if token(self.token_id) is None and self.spare_id is not None:
            self.token_id = self.spare_id
        self.image_token = self.token(self.token_id)

    def token(self, token_id: int) -> str:
        if (text := self._token(token_id)) is None:
            raise UserError(f"the tokenizer lacks the image token {token_id}; restore its files")
        return text

    @property
    def placeholder(self) -> str:
        """What the chat template writes for a picture, and `Layout.text` replaces."""
        return self.image_token

    @property
    def marked_placeholder(self) -> str:
        """That, with any marks that the template writes around it."""
        return self.placeholder

    def options(self) -> dict[str, Any]:
        """Further arguments of the image processor."""
        return {}

    @abstractmethod
    def layout(self, inputs: Inputs) -> Layout: ...

    @abstractmethod
    def encode(self, model: Any, inputs: Inputs) -> Iterator[Tensor]:
        """The embeddings in turn. Each tile is a pass of its own, to keep the layers short."""


class Idefics3(Family):
    """A grid of tiles, and then the whole picture as one more."""

    def options(self) -> dict[str, Any]:
        return {"return_row_col_info": True}

    def layout(self, inputs: Inputs) -> Layout:
        vision, edge = self.config.vision_config, "<fake_token_around_image>"
        count = (vision.image_size // vision.patch_size) ** 2 // self.config.scale_factor**2
        tile, (rows, columns) = self.image_token * count, (inputs["rows"], inputs["cols"])
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{it + 1}>{tile}" for it in range(columns[0][0]))
            for row in range(rows[0][0])
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return Layout(f"{grid}{edge}<global-img>{tile}{edge}")

    def encode(self, model: Any, inputs: Inputs) -> Iterator[Tensor]:
        for tile in inputs["pixel_values"].split(1, dim=1):
            yield model.get_image_features(tile).pooler_output[0]


class Gemma3(Family):
    """The whole picture, and with `do_pan_and_scan` some crops of it."""

    spare_id = 0  # Many GGUF files end just before the image token. This one is `<pad>`.

    def __init__(self, config: Any, processor: Any, token: TokenText) -> None:
        super().__init__(config, processor, token)
        self.max_run_tokens = config.mm_tokens_per_image

    @property
    def placeholder(self) -> str:
        return self.token(self.config.boi_token_id)

    def options(self) -> dict[str, Any]:
        """The released models leave these unset, and transformers' processor fills them in."""
        defaults = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
        named = {f"pan_and_scan_{key}": value for key, value in defaults.items()}
        return {key: getattr(self.processor, key, None) or value for key, value in named.items()}

    def layout(self, inputs: Inputs) -> Layout:
        body, end = self.image_token * self.max_run_tokens, self.token(self.config.eoi_token_id)
        whole = f"\n\n{self.placeholder}{body}{end}\n\n"
        if not (crops := " ".join([whole] * int(inputs["num_crops"][0]))):
            return Layout(whole)
        # The model was trained with these very words.
        between = "and here are some crops to help you see better"
        return Layout(f"Here is the original image {whole} {between} {crops}")

    def encode(self, model: Any, inputs: Inputs) -> Iterator[Tensor]:
        for crop in inputs["pixel_values"].split(1):
            yield model.get_image_features(crop).pooler_output[0]


class Gemma4(Family):
    def __init__(self, config: Any, processor: Any, token: TokenText) -> None:
        super().__init__(config, processor, token)
        self.max_run_tokens = processor.max_soft_tokens

    def layout(self, inputs: Inputs) -> Layout:
        begin, end = map(self.token, (self.config.boi_token_id, self.config.eoi_token_id))
        return Layout(begin + self.image_token * int(inputs["num_soft_tokens_per_image"][0]) + end)

    def encode(self, model: Any, inputs: Inputs) -> Iterator[Tensor]:
        features = model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"])
        yield features.pooler_output[0]


class Mistral3(Family):
    """Each row of embeddings ends with a token of its own."""

    @property
    def _side(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    def options(self) -> dict[str, Any]:
        return {"patch_size": self._side}

    def layout(self, inputs: Inputs) -> Layout:
        rows, columns = (int(pixels) // self._side for pixels in inputs["image_sizes"][0])
        return Layout("[IMG_BREAK]".join([self.image_token * columns] * rows) + "[IMG_END]")

    def encode(self, model: Any, inputs: Inputs) -> Iterator[Tensor]:
        features = model.get_image_features(inputs["pixel_values"], inputs["image_sizes"])
        yield features.pooler_output[0]


class Qwen3Vl(Family):
    cpu_max_pixels = 1 << 20

    @property
    def marked_placeholder(self) -> str:
        ids = self.config.vision_start_token_id, self.config.vision_end_token_id
        return self.placeholder.join(map(self.token, ids))

    def layout(self, inputs: Inputs) -> Layout:
        merged = self.config.vision_config.spatial_merge_size
        rows, columns = (int(patches) // merged for patches in inputs["image_grid_thw"][0][1:])
        return Layout(self.image_token * (rows * columns), columns)

    def encode(self, model: Any, inputs: Inputs) -> Iterator[Tensor]:
        features = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        deepstack = getattr(features, "deepstack_features", None) or []
        yield torch.cat([part[0] for part in (features.pooler_output, *deepstack)], dim=1)


FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    "qwen3_5": Qwen3Vl,
    "qwen3_5_moe": Qwen3Vl,
    "qwen3_vl": Qwen3Vl,
    "smolvlm": Idefics3,
}
"""By the outer `model_type`."""
