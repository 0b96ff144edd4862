"""Writes EXL2, laid out as exllamav2's converter does."""

import shutil
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import Tensor
from torch.nn.functional import pad

from text_generation_server.checkpoint.formats.exl2 import CODE_BITS, padded_columns
from text_generation_server.checkpoint.formats.schemes import Grouping
from text_generation_server.quantize.awq import ScalingOptions
from text_generation_server.quantize.formats import (
    exl2_measurement,
    exl2_sensitivity,
    exllamav2_layout,
)
from text_generation_server.quantize.formats.exl2_allocation import TOLERANCE, Allocation, allocate
from text_generation_server.quantize.formats.exl2_presets import HEAD_BITS, HEADS, groups_of
from text_generation_server.quantize.formats.writer import NamedTensors, Writer
from text_generation_server.quantize.grid_types import Coded
from text_generation_server.quantize.layerwise import LayerwiseModel
from text_generation_server.quantize.options import Options
from text_generation_server.quantize.output import Workspace
from text_generation_server.quantize.rounding import GridType, Rounded
from text_generation_server.quantize.source import Projection, SourceModel
from text_generation_server.quantize.sublayers import Blocks
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import Group
from text_generation_server.weights.bits import pack, pack_columns

_LAYOUT_VERSION = "0.3.2"
"""The release of exllamav2 whose files these match."""


class Exl2Writer(Writer):
    name = "EXL2"
    stem = "output"
    for_transformers = False
    keeps_bfloat16 = False
    quantizes_head = True
    given_measurement: dict[str, exl2_measurement.Losses] | None
    # Matrices with one input can differ in their groups, so scaling assumes the middle size.
    scaling = ScalingOptions(Grouping(64), reorders_inputs=True, stores_act_scales=False)

    @classmethod
    def check(cls, options: Options) -> None:
        if not 2 <= options.bits <= 8:
            raise UserError(f"--bits must be between 2 and 8 for EXL2, not {options.bits:g}")
        if options.group_size is not None:
            raise UserError("EXL2 chooses group sizes for each matrix; drop --group-size")
        if options.act_order is False:
            raise UserError("EXL2 always orders the inputs; drop --no-act-order")
        if options.static_groups:
            raise UserError("EXL2 always orders the inputs; drop --static-groups")
        if options.sym is False:
            raise UserError("EXL2 has no zero points; drop --no-sym, or use --format gptq")
        if options.head_bits not in (None, *HEADS):
            raise UserError(f"--head-bits must be 2, 3, 4, 5, 6 or 8, not {options.head_bits}")

    def __init__(self, options: Options, source: SourceModel) -> None:
        super().__init__(options, source)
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
        if dense := self._unusual_dense_modules:
            self.settings["modules_to_not_convert"] = dense
        if options.calibration:
            exl2_measurement.check_target(source.projections, options.bits)
        else:
            self._adopt(allocate(source.projections, options.bits))

    def prepare_calibration(self, length: int, fingerprint: str) -> None:
        calibration = self._options.calibration
        assert calibration is not None
        self._calibration, self._fingerprint = calibration, fingerprint
        if calibration.measurement is not None:
            self.given_measurement = self._read_measurement(calibration.measurement)
        name = calibration.file.name if calibration.file else "(self-generated)"
        self.settings["calibration"] = {
            "rows": calibration.file_windows + calibration.own_windows,
            "length": length,
            "dataset": name,
        }

    def measure(
        self, blocks: Blocks, model: LayerwiseModel, token_ids: Tensor, workspace: Workspace
    ) -> None:
        path = workspace.directory / exl2_measurement.FILE_NAME
        projections = self._source.projections
        if not path.exists():
            losses = self.given_measurement
            if losses is None:
                by_module = exl2_sensitivity.measure(
                    blocks, model, token_ids, self._calibration.damping, self.scaling
                )
                losses = exl2_measurement.pooled(projections, by_module)
            text = exl2_measurement.as_json(self._fingerprint, losses)
            workspace.save(path.name, lambda unfinished: unfinished.write_text(text))
        shutil.copyfile(path, workspace.checkpoint / path.name)
        # The file rounds the losses. Use those, so that reusing the file gives the same bytes.
        losses = self._read_measurement(path)
        self._adopt(exl2_measurement.allocate_measured(projections, losses, self._options.bits))

    def groups(self, projection: Projection) -> tuple[Group, ...]:
        return self._groups[projection]

    @property
    def grid_type(self) -> GridType:
        return Coded()

    def encode(self, rounded: Rounded, order: Tensor) -> dict[str, Tensor]:
        outputs = rounded.values.shape[1]
        padding = (0, padded_columns(outputs) - outputs)
        words, codes, scale_maxima, table = [], [], [], []
        offset = 0
        for group, values, grid in rounded.by_group():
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

    def arrange(
        self, config: dict[str, Any], tensors: NamedTensors
    ) -> tuple[dict[str, Any], NamedTensors]:
        return exllamav2_layout.arrange(config, tensors)

    def _read_measurement(self, path: Path) -> dict[str, exl2_measurement.Losses]:
        return exl2_measurement.read_measurement(path, self._fingerprint, self._source.projections)

    def _adopt(self, allocation: Allocation) -> None:
        groups, bits = allocation
        if abs(bits - (target := self._options.bits)) > TOLERANCE:
            logger.warning(f"This model's few matrices allow {bits:.2f} bits, not {target:g}")
        self._groups |= groups
        self.description = f"EXL2 at {bits:.3f} bits per weight, with a {self._head_bits}-bit head"
        self.settings["bits"] = round(bits, 2)
