"""Writes compressed-tensors' `pack-quantized` layout. Its reader in `checkpoint` describes it."""

import re

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.schemes import ALL_INPUTS, PACK_QUANTIZED
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats.single_width import SingleWidthWriter
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import Rounded
from text_generation_server.quantize.source import SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.bits import pack

_WIDTHS = (4, 8)


class CompressedTensorsWriter(SingleWidthWriter):
    name = "compressed-tensors"
    output_multiple = 8  # The zero points of a merged module's parts must fill whole words.
    symmetric_by_default = True

    @classmethod
    def check(cls, options: Options) -> None:
        if options.bits not in _WIDTHS:
            raise UserError(
                f"compressed-tensors is written with 4 or 8 bits, not {options.bits:g}; "
                "use --format gptq or exl2"
            )
        if options.asks_for_stored_order:
            raise UserError(
                "compressed-tensors is written with static groups, which store no order; "
                "drop --act-order, or use --format gptq"
            )
        super().check(options)

    def __init__(self, options: Options, source: SourceModel) -> None:
        super().__init__(options, source)
        self._require_whole_groups()
        # Readers cast scales to the model's type, so a scale that is finer would move the grid.
        if source.config.text("dtype", source.config.text("torch_dtype", "")) == "bfloat16":
            self.scale_type = torch.bfloat16
        size = self._grouping.size
        self.scaling = ScalingOptions(
            self._grouping, reorders_inputs=False, stores_act_scales=False
        )
        kind = "symmetric" if self.is_symmetric else "asymmetric"
        self.description = f"{kind} compressed-tensors at {self._bits} bits, with group size {size}"
        weights = {
            "num_bits": self._bits,
            "type": "int",
            "symmetric": self.is_symmetric,
            "strategy": "channel" if size == ALL_INPUTS else "group",
            "group_size": None if size == ALL_INPUTS else size,
            "dynamic": False,
            # This is the format's word for static groups. It is valid only with groups.
            "actorder": "weight" if options.calibration and size != ALL_INPUTS else None,
        }
        group = {
            "targets": ["Linear"],
            "weights": weights,
            "input_activations": None,
            "output_activations": None,
        }
        self.settings = {
            "quant_method": "compressed-tensors",
            "format": PACK_QUANTIZED,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": _ignored(source),
            "kv_cache_scheme": None,
        }

    def encode(self, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        """The format's signed values and zero points are stored with an offset, so as ours are."""
        scales, zeros = self._scales_and_zeros(rounded)
        tensors = {
            "weight_packed": pack(rounded.values, self._bits).T.contiguous(),
            "weight_scale": scales.T.contiguous(),
            "weight_shape": torch.tensor(rounded.values.T.shape),
        }
        if not self.is_symmetric:
            tensors["weight_zero_point"] = pack(zeros.T.contiguous(), self._bits)
        return tensors

    def _join(self, suffix: str, parts: list[Tensor]) -> Tensor:
        if suffix == "weight_shape":
            outputs, inputs = torch.stack(parts).T
            return torch.stack([outputs.sum(), inputs[0]])
        return torch.cat(parts)


def _ignored(source: SourceModel) -> list[str]:
    """The linear modules that stay dense, by name or after "re:" by pattern."""
    dense = [
        rf"re:{re.escape(module)}\..*" if module == source.mtp_module else module
        for module in source.dense_modules
    ]
    return list(dict.fromkeys(["lm_head", source.decoder.head.name, *dense]))
