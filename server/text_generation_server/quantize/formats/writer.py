"""What a format provides to the conversion, and the checks that several formats share."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from text_generation_server.checkpoint.formats.grouping import ALL_INPUTS, Grouping
from text_generation_server.errors import UserError
from text_generation_server.matrix import BLOCK_ROWS
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.source import Projection, SourceModel

_USUAL_GROUP_SIZES = (128, 64, 32)


class Writer(ABC):
    stem = "model"
    """The start of the weights files' names."""
    settings_file: str | None = None
    """Where older readers look for a second copy of the settings."""
    for_transformers = True
    keeps_bfloat16 = True
    """Otherwise the tensors that stay dense all become float16."""
    quantizes_head = False
    reorders_inputs = False

    description: str
    settings: dict[str, Any]
    """The `quantization_config`."""

    @staticmethod
    @abstractmethod
    def check(options: Options) -> None:
        """Refuses options that would suit no model."""

    @abstractmethod
    def __init__(self, options: Options, source: SourceModel) -> None:
        """Refuses options that do not suit this model."""

    @abstractmethod
    def encode(
        self, projection: Projection, weight: Tensor, order: Tensor | None
    ) -> dict[str, Tensor]:
        """The tensors of a weight [inputs, outputs], by suffix.

        `order` lists the inputs by falling importance, if `reorders_inputs` asks for that.
        """

    def placeholders(self) -> dict[str, Tensor]:
        """Tensors that change nothing, but that the format's own tools expect to find."""
        return {}


def check_group_size(options: Options) -> None:
    size = options.group_size
    if size is not None and size != ALL_INPUTS and (size <= 0 or size % BLOCK_ROWS):
        raise UserError(f"--group-size must be a multiple of {BLOCK_ROWS}, or -1, not {size}")


def check_shapes(source: SourceModel, format_name: str, output_multiple: int) -> None:
    for each in source.projections:
        if each.in_features % BLOCK_ROWS or each.out_features % output_multiple:
            raise UserError(
                f"{each.module} has {each.in_features} inputs and {each.out_features} outputs, but "
                f"{format_name} needs multiples of {BLOCK_ROWS} and {output_multiple}; "
                "serve this model dense"
            )


def dividing_group_size(source: SourceModel) -> int:
    """The largest usual size that leaves no short group, which many GPU kernels cannot take."""
    sizes = {projection.in_features for projection in source.projections}
    return next(size for size in _USUAL_GROUP_SIZES if all(each % size == 0 for each in sizes))


def choose_grouping(options: Options, source: SourceModel) -> Grouping:
    return Grouping(options.group_size or dividing_group_size(source))
