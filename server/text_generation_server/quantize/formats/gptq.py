"""Writes GPTQ in the v1 layout, which more readers take than v2."""

import re

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.schemes import GPTQ_WIDTHS
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats.single_width import SingleWidthWriter
from text_generation_server.quantize.options import Calibration, Options
from text_generation_server.quantize.rounding import Rounded
from text_generation_server.quantize.source import SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.bits import pack, pack_columns

_BLOCK = re.compile(r"^.*?\.\d+\.")


class GptqWriter(SingleWidthWriter):
    name = "GPTQ"
    output_multiple = 32
    lowest_zero = 1  # v1 stores zero points less one, and readers disagree on what -1 means.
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
        # Readers take `desc_act` to mean that g_idx is scattered, and vLLM refuses it outright.
        act_order = act_order and not options.static_groups
        self.scaling = ScalingOptions(
            self._grouping, reorders_inputs=act_order, stores_act_scales=False
        )
        kind = "symmetric GPTQ" if self.is_symmetric else "GPTQ"
        self.description = f"{kind} at {self._bits} bits, with group size {self._grouping.size}"
        self.settings = {
            "quant_method": "gptq",
            "bits": self._bits,
            "group_size": self._grouping.size,
            "desc_act": act_order,
            "sym": self.is_symmetric,
            "static_groups": options.static_groups,
            "true_sequential": True,
            # Readers reject a damping of 0, even where there was none.
            "damp_percent": (calibration or Calibration()).damping,
            "model_file_base_name": self.stem,
        }
        if dense := self._unusual_dense_modules:
            # GPTQModel's and vLLM's form: "-:" and a pattern for the modules to leave alone.
            ends = {module: r"\..*" if module == source.mtp_module else "$" for module in dense}
            self.settings["dynamic"] = {f"-:{re.escape(it)}{end}": {} for it, end in ends.items()}
        if source.decoder.dense_modules and not source.routers:
            # transformers does not read `dynamic`, but takes the modules that are quantized.
            within = (_BLOCK.sub("", each.stored_module) for each in source.projections)
            self.settings["modules_in_block_to_quantize"] = [list(dict.fromkeys(within))]

    def encode(self, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        scales, zeros = self._scales_and_zeros(rounded)
        position = order.argsort()
        return {
            "qweight": pack(rounded.values[position], self._bits),
            "qzeros": pack_columns(zeros - 1, self._bits),
            "scales": scales,
            "g_idx": (position // self._grouping.rows(len(order))).int(),
        }

    def _join(self, suffix: str, parts: list[Tensor]) -> Tensor:
        return parts[0] if suffix == "g_idx" else super()._join(suffix, parts)

    def placeholders(self) -> dict[str, Tensor]:
        return {
            f"{projection.module}.bias": torch.zeros(projection.out_features, dtype=torch.float16)
            for projection in self._source.projections
            if not self._source.has_bias(projection)
        }
