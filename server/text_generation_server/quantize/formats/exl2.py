"""Writes EXL2, laid out as exllamav2's converter does."""

from collections.abc import Mapping, Sequence

import torch
from loguru import logger
from torch import Tensor
from torch.nn.functional import pad

from text_generation_server.checkpoint.formats.exl2 import CODE_BITS, padded_columns
from text_generation_server.checkpoint.formats.grouping import Grouping
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats.exl2_allocation import TOLERANCE, Allocation, allocate
from text_generation_server.quantize.formats.exl2_measurement import (
    Losses,
    allocate_measured,
    check_target,
)
from text_generation_server.quantize.formats.exl2_presets import HEAD_BITS, HEADS, groups_of
from text_generation_server.quantize.formats.writer import Writer, check_shapes
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import Grid, Rounded, fit_coded
from text_generation_server.quantize.source import Projection, SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import Group
from text_generation_server.weights.bits import pack, pack_columns

_LAYOUT_VERSION = "0.3.2"
"""The release of exllamav2 whose files these match."""


class Exl2Writer(Writer):
    stem = "output"
    for_transformers = False
    keeps_bfloat16 = False
    quantizes_head = True
    keeps_fused_modules = False
    # Matrices with one input can differ in their groups, so scaling assumes the middle size.
    scaling = ScalingOptions(Grouping(64), reorders_inputs=True, stores_act_scales=False)

    @staticmethod
    def check(options: Options) -> None:
        if not 2 <= options.bits <= 8:
            raise UserError(f"--bits must be between 2 and 8 for EXL2, not {options.bits:g}")
        if options.group_size is not None:
            raise UserError("EXL2 chooses group sizes for each matrix; drop --group-size")
        if options.act_order is False:
            raise UserError("EXL2 always orders the inputs; drop --no-act-order")
        if options.head_bits not in (None, *HEADS):
            raise UserError(f"--head-bits must be 2, 3, 4, 5, 6 or 8, not {options.head_bits}")

    def __init__(self, options: Options, source: SourceModel) -> None:
        """If it `needs_measurement`, the decoder's groups are settled only by `allocate`."""
        check_shapes(source, "EXL2", output_multiple=1)
        self._options, self._projections = options, source.projections
        self._head_bits = options.head_bits or HEAD_BITS
        (head,) = source.head.projections
        self._groups = {head: groups_of(HEADS[self._head_bits], head.in_features)}
        self.settings = {
            "quant_method": "exl2",
            "version": _LAYOUT_VERSION,
            "bits": options.bits,
            "head_bits": self._head_bits,
            "calibration": {"rows": 0, "length": 0, "dataset": "(none)"},
        }
        # A few windows reach too few of an MoE's experts to rank them.
        self.needs_measurement = options.calibration is not None and not source.routers
        if self.needs_measurement:
            check_target(source.projections, options.bits)
        elif options.calibration and options.calibration.measurement:
            raise UserError("A mixture of experts is not measured; drop --measurement")
        else:
            self._adopt(allocate(source.projections, options.bits))

    def allocate(self, losses: Mapping[str, Losses]) -> None:
        self._adopt(allocate_measured(self._projections, losses, self._options.bits))

    def record_calibration(self, length: int) -> None:
        calibration = self._options.calibration
        assert calibration is not None
        name = calibration.file.name if calibration.file else "(self-generated)"
        self.settings["calibration"] = {
            "rows": calibration.samples,
            "length": length,
            "dataset": name,
        }

    def groups(self, projection: Projection) -> tuple[Group, ...]:
        return self._groups[projection]

    def fit(self, rows: Tensor, bits: int, costs: Tensor | None) -> Grid:
        return fit_coded(rows, bits, costs)

    def encode(self, rounded: Rounded, groups: Sequence[Group], order: Tensor) -> dict[str, Tensor]:
        outputs = rounded.values.shape[1]
        padding = (0, padded_columns(outputs) - outputs)
        words, codes, scale_maxima, table = [], [], [], []
        offset = 0
        values_by_group = torch.split(rounded.values, [group.rows for group in groups])
        for group, values, grid in zip(groups, values_by_group, rounded.grids, strict=True):
            assert grid.codes is not None and grid.scale_max is not None
            words.append(pack(pad(values, padding, value=1 << (group.bits - 1)), group.bits))
            codes.append(pad(grid.codes, padding))
            scale_maxima.append(grid.scale_max)
            table += [group.bits, offset]
            offset += group.words
        return {
            "q_weight": torch.cat(words),
            "q_scale": pack_columns(torch.stack(codes), CODE_BITS),
            "q_scale_max": torch.stack(scale_maxima),
            "q_groups": torch.tensor(table).short(),
            "q_invperm": order.argsort().int(),
        }

    def _adopt(self, allocation: Allocation) -> None:
        groups, bits = allocation
        if abs(bits - (target := self._options.bits)) > TOLERANCE:
            logger.warning(f"This model's few matrices allow {bits:.2f} bits, not {target:g}")
        self._groups |= groups
        self.description = f"EXL2 at {bits:.3f} bits per weight, with a {self._head_bits}-bit head"
        self.settings["bits"] = round(bits, 2)
