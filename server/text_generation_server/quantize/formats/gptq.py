"""Writes asymmetric GPTQ in the v1 layout, which every reader takes."""

import torch
from torch import Tensor

from text_generation_server.bits import pack, pack_columns
from text_generation_server.checkpoint.formats.gptq import GPTQ_WIDTHS
from text_generation_server.errors import UserError
from text_generation_server.quantize.formats.writer import (
    Writer,
    check_group_size,
    check_shapes,
    choose_grouping,
)
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import round_affine
from text_generation_server.quantize.source import Projection, SourceModel


class GptqWriter(Writer):
    settings_file = "quantize_config.json"

    @staticmethod
    def check(options: Options) -> None:
        if options.bits not in GPTQ_WIDTHS:
            raise UserError(
                f"GPTQ has 2, 3, 4 or 8 bits, not {options.bits:g}; "
                "--format exl2 reaches the sizes in between"
            )
        check_group_size(options)

    def __init__(self, options: Options, source: SourceModel) -> None:
        check_shapes(source, "GPTQ", output_multiple=32)
        self._source = source
        self._bits = int(options.bits)
        self._grouping = choose_grouping(options, source)
        self.reorders_inputs = options.act_order
        self.description = f"GPTQ at {self._bits} bits, with group size {self._grouping.size}"
        self.settings = {
            "quant_method": "gptq",
            "bits": self._bits,
            "group_size": self._grouping.size,
            "desc_act": options.act_order,
            "sym": False,
            "static_groups": False,
            "true_sequential": True,
            "damp_percent": 0.01,  # Unused by rounding, but readers reject a damping of 0.
            "model_file_base_name": self.stem,
        }

    def encode(
        self, projection: Projection, weight: Tensor, order: Tensor | None
    ) -> dict[str, Tensor]:
        rows = self._grouping.rows(projection.in_features)
        group_of_input = self._grouping.in_order(projection.in_features)
        ordered = weight if order is None else weight[order]
        # v1 stores zero points less one, and readers disagree on what -1 means.
        values, scales, zeros = round_affine(ordered, self._bits, rows, lowest_zero=1)
        if order is not None:
            position = order.argsort()
            values, group_of_input = values[position], group_of_input[position]
        return {
            "qweight": pack(values, self._bits),
            "qzeros": pack_columns(zeros - 1, self._bits),
            "scales": scales,
            "g_idx": group_of_input.int(),
        }

    def placeholders(self) -> dict[str, Tensor]:
        return {
            f"{projection.module}.bias": torch.zeros(projection.out_features, dtype=torch.float16)
            for projection in self._source.projections
            if not self._source.has(f"{projection.module}.bias")
        }
