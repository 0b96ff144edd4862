"""Writes asymmetric GPTQ in the v1 layout, which every reader takes."""

import re

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.schemes import GPTQ_WIDTHS
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats.single_width import SingleWidthWriter, scales_and_zeros
from text_generation_server.quantize.options import Calibration, Options
from text_generation_server.quantize.rounding import Rounded
from text_generation_server.quantize.source import SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.bits import pack, pack_columns


class GptqWriter(SingleWidthWriter):
    name = "GPTQ"
    output_multiple = 32
    lowest_zero = 1  # v1 stores zero points less one, and readers disagree on what -1 means.
    per_input_suffixes = ("g_idx",)
    settings_file = "quantize_config.json"

    @classmethod
    def check(cls, options: Options) -> None:
        if options.bits not in GPTQ_WIDTHS:
            raise UserError(
                f"GPTQ has 2, 3, 4 or 8 bits, not {options.bits:g}; "
                "--format exl2 reaches the sizes in between"
            )
        super().check(options)

    def __init__(self, options: Options, source: SourceModel) -> None:
        super().__init__(options, source)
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
        if dense := self._unusual_dense_modules:
            # GPTQModel's and vLLM's form: "-:" and a pattern for the modules to leave alone.
            ends = {module: r"\..*" if module == source.mtp_module else "$" for module in dense}
            self.settings["dynamic"] = {f"-:{re.escape(it)}{end}": {} for it, end in ends.items()}

    def encode(self, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        scales, zeros = scales_and_zeros(rounded)
        position = order.argsort()
        return {
            "qweight": pack(rounded.values[position], self._bits),
            "qzeros": pack_columns(zeros - 1, self._bits),
            "scales": scales,
            "g_idx": (position // self._grouping.rows(len(order))).int(),
        }

    def placeholders(self) -> dict[str, Tensor]:
        return {
            f"{projection.module}.bias": torch.zeros(projection.out_features, dtype=torch.float16)
            for projection in self._source.projections
            if not self._source.has_bias(projection)
        }
