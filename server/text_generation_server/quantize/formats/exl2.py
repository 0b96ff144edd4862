"""Writes EXL2, laid out as exllamav2's converter does."""

import torch
from loguru import logger
from torch import Tensor

from text_generation_server.bits import pack, pack_columns
from text_generation_server.checkpoint.formats.exl2 import CODE_BITS, padded_columns
from text_generation_server.errors import UserError
from text_generation_server.quantize.formats.exl2_allocation import TOLERANCE, allocate
from text_generation_server.quantize.formats.exl2_presets import HEAD, HEAD_BITS, groups_of
from text_generation_server.quantize.formats.writer import Writer, check_shapes
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.rounding import round_coded
from text_generation_server.quantize.source import Projection, SourceModel

_LAYOUT_VERSION = "0.3.2"
"""The release of exllamav2 whose files these match."""


class Exl2Writer(Writer):
    stem = "output"
    for_transformers = False
    keeps_bfloat16 = False
    quantizes_head = True
    reorders_inputs = True

    @staticmethod
    def check(options: Options) -> None:
        if not 2 <= options.bits <= 8:
            raise UserError(f"--bits must be between 2 and 8 for EXL2, not {options.bits:g}")
        if options.group_size is not None:
            raise UserError("EXL2 chooses group sizes for each matrix; drop --group-size")

    def __init__(self, options: Options, source: SourceModel) -> None:
        check_shapes(source, "EXL2", output_multiple=1)
        groups, bits = allocate(source.projections, options.bits)
        if abs(bits - options.bits) > TOLERANCE:
            logger.warning(f"This model's few matrices allow {bits:.2f} bits, not {options.bits:g}")
        (head,) = source.head.projections
        self._groups = groups | {head: groups_of(HEAD, head.in_features)}
        self.description = f"EXL2 at {bits:.3f} bits per weight, with a {HEAD_BITS}-bit head"
        self.settings = {
            "quant_method": "exl2",
            "version": _LAYOUT_VERSION,
            "bits": round(bits, 2),
            "head_bits": HEAD_BITS,
            "calibration": {"rows": 0, "length": 0, "dataset": "(none)"},
        }

    def encode(
        self, projection: Projection, weight: Tensor, order: Tensor | None
    ) -> dict[str, Tensor]:
        assert order is not None
        groups = self._groups[projection]
        padding = padded_columns(projection.out_features) - projection.out_features
        words, codes, scale_maxima, table = [], [], [], []
        offset = 0
        inputs_by_group = torch.split(order, [group.rows for group in groups])
        for group, inputs in zip(groups, inputs_by_group, strict=True):
            rounded = round_coded(torch.nn.functional.pad(weight[inputs], (0, padding)), group.bits)
            words.append(pack(rounded.values, group.bits))
            codes.append(rounded.codes)
            scale_maxima.append(rounded.scale_max)
            table += [group.bits, offset]
            offset += group.words
        return {
            "q_weight": torch.cat(words),
            "q_scale": pack_columns(torch.stack(codes), CODE_BITS),
            "q_scale_max": torch.stack(scale_maxima),
            "q_groups": torch.tensor(table).short(),
            "q_invperm": order.argsort().int(),
        }
