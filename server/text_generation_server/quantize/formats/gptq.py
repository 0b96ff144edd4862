"""Writes asymmetric GPTQ in the v1 layout, which every reader takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.gptq import GPTQ_WIDTHS
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats.writer import (
    Writer,
    check_shapes,
    check_single_width,
    choose_grouping,
    scales_and_zeros,
    single_width_groups,
)
from text_generation_server.quantize.options import Calibration, Options
from text_generation_server.quantize.rounding import Grid, Rounded, fit_affine
from text_generation_server.quantize.source import Projection, SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import Group
from text_generation_server.weights.bits import pack, pack_columns


class GptqWriter(Writer):
    settings_file = "quantize_config.json"

    @staticmethod
    def check(options: Options) -> None:
        if options.bits not in GPTQ_WIDTHS:
            raise UserError(
                f"GPTQ has 2, 3, 4 or 8 bits, not {options.bits:g}; "
                "--format exl2 reaches the sizes in between"
            )
        check_single_width(options)

    def __init__(self, options: Options, source: SourceModel) -> None:
        check_shapes(source, "GPTQ", output_multiple=32)
        self._source = source
        self._bits = int(options.bits)
        self._grouping = choose_grouping(options, source)
        calibration = options.calibration
        act_order = calibration is not None if options.act_order is None else options.act_order
        self.scaling = ScalingOptions(
            self._grouping, reorders_inputs=act_order, stores_act_scales=False
        )
        self.description = f"GPTQ at {self._bits} bits, with group size {self._grouping.size}"
        self.settings = {
            "quant_method": "gptq",
            "bits": self._bits,
            "group_size": self._grouping.size,
            "desc_act": act_order,
            "sym": False,
            "static_groups": False,
            "true_sequential": True,
            # Readers reject a damping of 0, even where there was none.
            "damp_percent": (calibration or Calibration()).damping,
            "model_file_base_name": self.stem,
        }

    def groups(self, projection: Projection) -> tuple[Group, ...]:
        return single_width_groups(self._grouping, self._bits, projection.in_features)

    def fit(self, rows: Tensor, bits: int, costs: Tensor | None) -> Grid:
        # v1 stores zero points less one, and readers disagree on what -1 means.
        return fit_affine(rows, bits, costs, lowest_zero=1)

    def encode(self, rounded: Rounded, groups: Sequence[Group], order: Tensor) -> dict[str, Tensor]:
        scales, zeros = scales_and_zeros(rounded)
        position = order.argsort()
        return {
            "qweight": pack(rounded.values[position], self._bits),
            "qzeros": pack_columns(zeros - 1, self._bits),
            "scales": scales,
            "g_idx": self._grouping.in_order(len(order))[position.cpu()].int(),
        }

    def placeholders(self) -> dict[str, Tensor]:
        return {
            f"{projection.module}.bias": torch.zeros(projection.out_features, dtype=torch.float16)
            for projection in self._source.projections
            if not self._source.has_bias(projection)
        }
