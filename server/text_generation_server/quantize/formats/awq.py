"""Writes AWQ in the gemm layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_server.checkpoint.formats.awq import AWQ_BITS, COLUMN_OF_NIBBLE
from text_generation_server.layers import Mlp
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats.writer import (
    Writer,
    check_shapes,
    check_single_width,
    choose_grouping,
    dividing_group_size,
    scales_and_zeros,
    single_width_groups,
)
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import Grid, Rounded, fit_affine
from text_generation_server.quantize.source import Projection, SourceModel
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import Group


class AwqWriter(Writer):
    @staticmethod
    def check(options: Options) -> None:
        if options.bits != AWQ_BITS:
            raise UserError(f"AWQ has 4 bits, not {options.bits:g}; use --format gptq or exl2")
        if options.act_order:
            raise UserError("AWQ cannot store an order; drop --act-order, or use --format gptq")
        check_single_width(options)

    def __init__(self, options: Options, source: SourceModel) -> None:
        check_shapes(source, "AWQ", output_multiple=8)
        self._source = source
        self._grouping = choose_grouping(options, source)
        for each in source.projections:
            if each.in_features % self._grouping.rows(each.in_features):
                raise UserError(
                    f"AWQ needs whole groups, but {self._grouping.size} does not divide the "
                    f"{each.in_features} inputs of {each.module}; "
                    f"use --group-size {dividing_group_size(source)}"
                )
        self.scaling = ScalingOptions(self._grouping, reorders_inputs=False, stores_act_scales=True)
        self.description = f"AWQ with group size {self._grouping.size}"
        self.settings = {
            "quant_method": "awq",
            "bits": AWQ_BITS,
            "group_size": self._grouping.size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": source.routers or None,
        }

    def groups(self, projection: Projection) -> tuple[Group, ...]:
        return single_width_groups(self._grouping, AWQ_BITS, projection.in_features)

    def fit(self, rows: Tensor, bits: int, costs: Tensor | None) -> Grid:
        return fit_affine(rows, bits, costs)

    def encode(self, rounded: Rounded, groups: Sequence[Group], order: Tensor) -> dict[str, Tensor]:
        scales, zeros = scales_and_zeros(rounded)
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
    """uint8 [R, N] to int32 [R, N / 8]."""
    columns = values.view(len(values), -1, 8)
    pairs = zip(COLUMN_OF_NIBBLE[::2], COLUMN_OF_NIBBLE[1::2], strict=True)
    packed_bytes = [columns[..., low] | columns[..., high] << AWQ_BITS for low, high in pairs]
    return torch.stack(packed_bytes, dim=-1).flatten(1).view(torch.int32)
