"""The base class for formats with one width and one group size throughout, and a dense head."""

from collections import defaultdict

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.schemes import ALL_INPUTS, Grouping, Scheme
from text_generation_server.quantize.formats.writer import NamedTensors, Writer
from text_generation_server.quantize.grid_types import Affine, Symmetric
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import GridType, Rounded
from text_generation_server.quantize.source import Projection, SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import BLOCK_ROWS, Group

_USUAL_GROUP_SIZES = (128, 64, 32)


def default_group_size(source: SourceModel) -> int:
    """It leaves no short group, which many GPU kernels cannot take."""
    widths = {projection.in_features for projection in source.projections}
    return next(size for size in _USUAL_GROUP_SIZES if all(w % size == 0 for w in widths))


class SingleWidthWriter(Writer):
    lowest_zero = 0
    """The lowest zero point that the format can store."""
    symmetric_by_default = False
    scale_type = torch.float16

    @classmethod
    def check(cls, options: Options) -> None:
        if options.head_bits is not None:
            raise UserError("Only EXL2 quantizes the head; drop --head-bits, or use --format exl2")
        if options.calibration and options.calibration.measurement:
            raise UserError("Only EXL2 is measured; drop --measurement, or use --format exl2")
        if options.act_order and options.static_groups and not options.calibration:
            raise UserError(
                "--rtn rounds in no order, so with --static-groups --act-order would do nothing; "
                "drop one of the three"
            )
        size = options.group_size
        if size is not None and size != ALL_INPUTS and (size <= 0 or size % BLOCK_ROWS):
            raise UserError(f"--group-size must be a multiple of {BLOCK_ROWS}, or -1, not {size}")

    def __init__(self, options: Options, source: SourceModel) -> None:
        super().__init__(options, source)
        self._bits = int(options.bits)
        self._grouping = Grouping(options.group_size or default_group_size(source))
        self.is_symmetric = self.symmetric_by_default if options.sym is None else options.sym

    @property
    def stored_scheme(self) -> Scheme:
        return Scheme(self._bits, self._grouping, self.is_symmetric, self.scaling.reorders_inputs)

    def groups(self, projection: Projection) -> tuple[Group, ...]:
        count, rows = projection.in_features, self._grouping.rows(projection.in_features)
        return tuple(Group(min(rows, count - start), self._bits) for start in range(0, count, rows))

    @property
    def grid_type(self) -> GridType:
        if self.is_symmetric:
            return Symmetric(self.scale_type)
        return Affine(self.lowest_zero, self.scale_type)

    def merge_modules(self, tensors: NamedTensors) -> NamedTensors:
        merged = {
            each.module: each.stored_module for each in self._source.projections if each.outputs
        }
        members = defaultdict(list)
        for module, whole in merged.items():
            members[whole].append(module)
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            module, _, suffix = name.rpartition(".")
            if module not in merged:
                yield name, tensor
                continue
            waiting[name] = tensor
            names = [f"{member}.{suffix}" for member in members[merged[module]]]
            if all(each in waiting for each in names):
                parts = list(map(waiting.pop, names))
                yield f"{merged[module]}.{suffix}", self._join(suffix, parts)

    def _join(self, suffix: str, parts: list[Tensor]) -> Tensor:
        """One tensor of a merged module, from those of its members."""
        return torch.cat(parts, dim=-1)

    def _scales_and_zeros(self, rounded: Rounded) -> tuple[Tensor, Tensor]:
        """The scales as `scale_type` and the zero points as uint8, both [groups, outputs]."""
        scales = torch.stack([grid.scale for grid in rounded.grids]).to(self.scale_type)
        return scales, torch.stack([grid.zero for grid in rounded.grids]).byte()

    def _require_whole_groups(self) -> None:
        size = self._grouping.size
        for each in self._source.projections:
            if each.in_features % size:  # -1 divides every size.
                raise UserError(
                    f"{self.name} needs whole groups, but {size} does not divide the "
                    f"{each.in_features} inputs of {each.module}; "
                    f"use --group-size {default_group_size(self._source)}"
                )
