"""Writes AWQ in the gemm layout."""

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.awq import COLUMN_OF_NIBBLE
from text_generation_server.checkpoint.formats.schemes import AWQ_BITS
from text_generation_server.layers import Mlp
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats.single_width import SingleWidthWriter
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import Rounded
from text_generation_server.quantize.source import SourceModel
from text_generation_server.utils.errors import UserError


class AwqWriter(SingleWidthWriter):
    name = "AWQ"
    output_multiple = 8

    @classmethod
    def check(cls, options: Options) -> None:
        if options.bits != AWQ_BITS:
            raise UserError(f"AWQ has 4 bits, not {options.bits:g}; use --format gptq or exl2")
        if options.asks_for_stored_order:
            raise UserError("AWQ cannot store an order; drop --act-order, or use --format gptq")
        if options.sym:
            raise UserError(
                "AWQ has a zero point for each group; "
                "drop --sym, or use --format gptq or compressed-tensors"
            )
        super().check(options)

    def __init__(self, options: Options, source: SourceModel) -> None:
        super().__init__(options, source)
        self._require_whole_groups()
        self.scaling = ScalingOptions(self._grouping, reorders_inputs=False, stores_act_scales=True)
        self.description = f"AWQ with group size {self._grouping.size}"
        self.settings = {
            "quant_method": "awq",
            "bits": AWQ_BITS,
            "group_size": self._grouping.size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": source.dense_modules or None,
        }

    def encode(self, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        scales, zeros = self._scales_and_zeros(rounded)
        return {
            "qweight": _interleave(rounded.values),
            "qzeros": _interleave(zeros),
            "scales": scales,
        }

    def placeholders(self) -> dict[str, Tensor]:
        """An ungated activation's output is divided by scales, which rounding leaves at 1."""
        return {
            mlp.act_scales.name: torch.ones(mlp.act_scales.length, dtype=torch.float16)
            for mlp in self._source.decoder.walk(Mlp)
            if mlp.act_scales
        }


def _interleave(values: Tensor) -> Tensor:
    """Packs uint8 [R, N] into int32 [R, N / 8], in AWQ's order of nibbles."""
    columns = values.view(len(values), -1, 8)
    pairs = zip(COLUMN_OF_NIBBLE[::2], COLUMN_OF_NIBBLE[1::2], strict=True)
    packed_bytes = [columns[..., low] | columns[..., high] << AWQ_BITS for low, high in pairs]
    return torch.stack(packed_bytes, dim=-1).flatten(1).view(torch.int32)
