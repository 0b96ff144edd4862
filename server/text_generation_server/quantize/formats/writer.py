"""What a format provides to the conversion, and the checks that several formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.grouping import ALL_INPUTS, Grouping
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import Grid, Rounded
from text_generation_server.quantize.source import Projection, SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import BLOCK_ROWS, Group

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
    keeps_fused_modules = True
    """Otherwise each projection in one is written under a name of its own."""

    scaling: ScalingOptions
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
    def groups(self, projection: Projection) -> tuple[Group, ...]: ...

    @abstractmethod
    def fit(self, rows: Tensor, bits: int, costs: Tensor | None) -> Grid:
        """A `Fit` among the grids that the format can store."""

    @abstractmethod
    def encode(self, rounded: Rounded, groups: Sequence[Group], order: Tensor) -> dict[str, Tensor]:
        """A matrix's tensors, by suffix. `order` has the input of each of the rounded rows."""

    def tensors(self, projection: Projection, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        parts = self.encode(rounded, self.groups(projection), order)
        return {f"{projection.module}.{part}": tensor.cpu() for part, tensor in parts.items()}

    def dense_type(self, original: torch.dtype) -> torch.dtype:
        """What a tensor that stays dense is stored as."""
        return original if original == torch.bfloat16 and self.keeps_bfloat16 else torch.float16

    def record_calibration(self, length: int) -> None:  # noqa: B027
        """Notes the windows' length in the settings, if they have a place for it."""

    def placeholders(self) -> dict[str, Tensor]:
        """Tensors that change nothing, but that the format's own tools expect to find."""
        return {}


def check_single_width(options: Options) -> None:
    """For the formats that have one width and group size throughout, and a dense head."""
    if options.head_bits is not None:
        raise UserError("Only EXL2 quantizes the head; drop --head-bits, or use --format exl2")
    if options.calibration and options.calibration.measurement:
        raise UserError("Only EXL2 is measured; drop --measurement, or use --format exl2")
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


def single_width_groups(grouping: Grouping, bits: int, in_features: int) -> tuple[Group, ...]:
    rows = grouping.rows(in_features)
    return tuple(Group(min(rows, in_features - at), bits) for at in range(0, in_features, rows))


def scales_and_zeros(rounded: Rounded) -> tuple[Tensor, Tensor]:
    """float16 and uint8 [groups, outputs]."""
    scales = torch.stack([grid.scale for grid in rounded.grids])
    return scales.half(), torch.stack([grid.zero for grid in rounded.grids]).byte()
