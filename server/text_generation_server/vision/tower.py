"""transformers' image processor and vision tower, without the language model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from loguru import logger
from torch import Tensor, nn

from text_generation_server.checkpoint import multimodal
from text_generation_server.checkpoint.fingerprint import of_json, of_tensors
from text_generation_server.checkpoint.tensors import FLOATS, TensorFiles
from text_generation_server.utils.errors import UserError
from text_generation_server.vision import pictures
from text_generation_server.vision.families import FAMILIES, Inputs, TokenText
from text_generation_server.vision.source import VisionSource

_NOT_FOR_IMAGES = ("language_model", "text_model", "audio_tower", "embed_audio")


class VisionTower:
    """Constructing one loads the weights. One thread at a time may call `encode`."""

    def __init__(
        self,
        source: VisionSource,
        token: TokenText,
        processor_kwargs: Mapping[str, Any],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`token` gives the text of a token id."""
        config = transformers.AutoConfig.from_pretrained(source.directory, trust_remote_code=False)
        self._processor = _load_processor(source, processor_kwargs)
        self.family = FAMILIES[config.model_type](config, self._processor, token)
        if device.type == "cpu" and not processor_kwargs.keys() & {"size", "max_pixels"}:
            _limit_pixels(self._processor, self.family.cpu_max_pixels)
        self.hidden_size: int = config.text_config.hidden_size

        tensors = TensorFiles(source.weights, _tower_name)
        self._model = _load_model(config, tensors, dtype).to(device)
        self._device, self._dtype = device, dtype
        settings = source.config.values, self._processor.to_json_string()
        self.fingerprint = of_json([*settings, of_tensors(tensors.recorded_files)])
        self.num_bytes = sum(each.nbytes for each in self._model.parameters())

        self._between_layers: Callable[[], None] = lambda: None
        stacks = (each for each in self._model.modules() if isinstance(each, nn.ModuleList))
        for layer in (layer for stack in stacks for layer in stack):
            layer.register_forward_pre_hook(lambda *_: self._between_layers())

    def process(self, file: bytes, max_pixels: int) -> Inputs:
        """Decodes, resizes and tiles an image."""
        picture = pictures.decode(file, max_pixels)
        try:
            inputs = self._processor([[picture]], return_tensors="pt", **self.family.options())
        except ValueError as error:  # Some refuse a picture that is too narrow.
            raise UserError(f"the model cannot take it ({error}); crop or pad it") from error
        return dict(inputs)

    @torch.inference_mode()
    def encode(self, inputs: Inputs, between_layers: Callable[[], None]) -> Tensor:
        """float32 [embeddings, values] on the host. `between_layers` may wait, or raise."""
        self._between_layers = between_layers
        moved = {name: self._to_device(value) for name, value in inputs.items()}
        return torch.cat(list(self.family.encode(self._model, moved))).float().cpu()

    def _to_device(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else None)


def _tower_name(stored: str) -> str | None:
    is_tower = multimodal.text_name(stored) is None and "audio" not in stored
    return stored if is_tower else None


def _load_processor(source: VisionSource, changes: Mapping[str, Any]) -> Any:
    """Pillow resizes, so that the pixels do not depend on whether torchvision is installed."""
    processor = transformers.AutoImageProcessor.from_pretrained(
        source.directory, backend="pil", trust_remote_code=False, **changes
    )
    known = sorted(processor.valid_kwargs.__annotations__)
    if unknown := sorted(set(changes).difference(known)):
        raise UserError(
            f"--mm-processor-kwargs has {unknown[0]}, which this model's image processor does not "
            f"know; it takes {', '.join(known)}"
        )
    return processor


def _limit_pixels(processor: Any, most: int | None) -> None:
    if most and processor.size.longest_edge > most:
        logger.info(
            f"On a CPU, images are scaled down to {most} pixels in place of the model's "
            f"{processor.size.longest_edge}; `size` in --mm-processor-kwargs sets another limit"
        )
        processor.size.longest_edge = most


def _load_model(config: Any, tensors: TensorFiles, dtype: torch.dtype) -> Any:
    """The multimodal base model, with only the modules that `get_image_features` calls."""
    whole: Any = transformers.MODEL_MAPPING[type(config)]

    def construct(self: nn.Module, config: Any) -> None:
        whole.__init__(self, config)  # Its weights are on the meta device, and take no memory.
        for name in filter(self._modules.get, _NOT_FOR_IMAGES):
            setattr(self, name, None)

    # transformers translates the names of older checkpoints only for classes of its own.
    members = {"__init__": construct, "__module__": whole.__module__}
    tower: Any = type(whole.__name__, (whole,), members)
    remedy = "name a repository with the original tower with --vision-model"
    if packed := [name for name in tensors if tensors.header(name).dtype not in FLOATS]:
        raise UserError(f"the vision tower is quantized, as in {packed[0]}; {remedy}")
    if hasattr(config, "quantization_config"):  # It describes the language model.
        del config.quantization_config
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    model, report = tower.from_pretrained(
        None,
        config=config,
        state_dict={name: tensors.load_finite(name).clone() for name in tensors},
        dtype=dtype,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"the checkpoint lacks the vision tower's {missing[0]}; {remedy}")
    if surplus := sorted(report["unexpected_keys"]):
        raise UserError(f"the vision tower has no use for the tensor {surplus[0]}; {remedy}")
    return model.eval()
