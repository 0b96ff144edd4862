"""The interface between the conversion and a format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.schemes import Scheme
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.output import Workspace
from text_generation_server.quantize.rounding import GridType, Rounded
from text_generation_server.quantize.source import Projection, SourceModel
from text_generation_server.quantize.sublayers import Blocks
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import BLOCK_ROWS, Group

NamedTensors = Iterator[tuple[str, Tensor]]


class Writer(ABC):
    name: str
    output_multiple = 1
    """Each matrix's number of outputs must be a multiple of this."""
    stem = "model"
    """The start of the weights files' names."""
    settings_file: str | None = None
    """The file in which older readers look for a second copy of the settings."""
    for_transformers = True
    keeps_bfloat16 = True
    """If false, the tensors that stay dense all become float16."""
    quantizes_head = False

    scaling: ScalingOptions
    description: str
    settings: dict[str, Any]
    """The `quantization_config`."""
    given_measurement: object = None
    """The contents of `--measurement`, which a resumed run must have too."""

    @classmethod
    @abstractmethod
    def check(cls, options: Options) -> None:
        """Refuses options that would suit no model."""

    def __init__(self, options: Options, source: SourceModel) -> None:
        """Refuses options that do not suit this model."""
        self._options, self._source = options, source
        for each in source.projections:
            if each.in_features % BLOCK_ROWS or each.out_features % self.output_multiple:
                raise UserError(
                    f"{each.module} has {each.in_features} inputs and {each.out_features} outputs, "
                    f"but {self.name} needs multiples of {BLOCK_ROWS} and {self.output_multiple}; "
                    "serve this model dense"
                )

    @property
    def stored_scheme(self) -> Scheme | None:
        """The width and the groups of all matrices, unless the format mixes them."""
        return None

    def prepare_calibration(self, length: int, fingerprint: str) -> None:  # noqa: B027
        """Receives the windows' length and the model's fingerprint, before any work is done."""

    def measure(  # noqa: B027
        self, blocks: Blocks, model: LayerwiseModel, token_ids: Tensor, workspace: Workspace
    ) -> None:
        """Lets a format choose its groups from the calibration text."""

    @abstractmethod
    def groups(self, projection: Projection) -> tuple[Group, ...]: ...

    @property
    @abstractmethod
    def grid_type(self) -> GridType: ...

    @abstractmethod
    def encode(self, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        """A matrix's tensors, by suffix. `order` has the input of each of the rounded rows."""

    def tensors(self, module: str, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        return {
            f"{module}.{part}": each.cpu() for part, each in self.encode(rounded, order).items()
        }

    def dense_type(self, original: torch.dtype) -> torch.dtype:
        """The type in which a tensor that stays dense is stored."""
        return original if original == torch.bfloat16 and self.keeps_bfloat16 else torch.float16

    @property
    def _unusual_dense_modules(self) -> list[str]:
        """The modules that stay dense, unless they are only routers, which readers expect."""
        source = self._source
        return [] if source.dense_modules == source.routers else source.dense_modules

    def placeholders(self) -> dict[str, Tensor]:
        """Tensors that change nothing, but that the format's own tools expect to find."""
        return {}

    def merge_modules(self, tensors: NamedTensors) -> NamedTensors:
        """Joins the parts of each merged module, such as `qkv_proj`, if the format keeps those."""
        return tensors

    def arrange(
        self, config: dict[str, Any], tensors: NamedTensors
    ) -> tuple[dict[str, Any], NamedTensors]:
        """The finished config and tensors, under the names that the format's readers expect."""
        return config, tensors
