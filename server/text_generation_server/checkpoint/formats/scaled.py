"""FP8, W8A8, NVFP4 and MXFP4. With K inputs, N outputs, and blocks of n outputs by k inputs:

values        E4M3 or int8 [N, K], or uint8 [N, K / 2] with two E2M1 codes, the low nibble first
scale         [ceil(N / n), ceil(K / k)]  floats, or E4M3 (NVFP4), or E8M0 (MXFP4)
zero point    int8, shaped as the scale   only for asymmetric int8
global scale  one float                   only for NVFP4

`dialects.py` has each tool's names for them. Tools also differ in the axes of length 1 that they
give to scales, so those do not count.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats.dialects import Block, Layout, layouts
from text_generation_server.checkpoint.formats.row_range import RowRange, padded_order
from text_generation_server.checkpoint.matrix_header import MatrixHeader
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.checkpoint.tensors import FLOATS, TensorFiles
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import NestedScales, PackedWeight
from text_generation_server.weights.codebooks import E2M1, E4M3
from text_generation_server.weights.e8m0 import e8m0_scales
from text_generation_server.weights.scales import Scales

_ZERO_POINT = "weight_zero_point"
_NOT_FINITE = "holds values that are not finite"
_SIGN = 0x80
"""Flipping this bit of an int8 adds 128, which makes it a code around the middle of the range."""

# For each type of value: its bits, its type in safetensors, and its codebook.
_VALUE_TYPES = {"e4m3": (8, "F8_E4M3", E4M3), "int8": (8, "I8", None), "e2m1": (4, "U8", E2M1)}


class ScaledReader:
    """A module gets the layout that its tensors fit, as in `GroupedReader`."""

    row_alignment = PackedWeight.row_alignment

    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        self._tensors, self.layouts = tensors, layouts(settings)

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        return padded_order(in_features)

    def header(self, module: str, in_features: int, out_features: int) -> MatrixHeader:
        layout = self._layout(module, in_features, out_features)
        bits, _, codebook = _VALUE_TYPES[layout.value_type]
        rows = RowRange(in_features, layout.block.inputs, bits)
        table = rows.meta_table(out_features)
        scales: Scales = table
        if layout.global_scale:
            scales = _nested(table.to(torch.float8_e4m3fn), table[0, 0])
        size = self._tensors.measure(self._names(module, layout))
        return rows.header(
            size, scales, table if self._has_zeros(module, layout) else None, codebook
        )

    def matrix(
        self, module: str, in_features: int, out_features: int, region: WeightSlice
    ) -> PackedWeight:
        layout = self._layout(module, in_features, out_features)
        bits, _, codebook = _VALUE_TYPES[layout.value_type]
        rows, block = RowRange(in_features, layout.block.inputs, bits, region.rows), layout.block
        outputs = torch.arange(out_features)[region.columns]

        def table(stored: Tensor) -> Tensor:
            """A value for each group in each column, so that any columns can be cut or fused."""
            grid = stored.view(_grid(block, in_features, out_features))
            return grid[outputs // block.outputs][
                :, rows.first_inputs // block.inputs
            ].T.contiguous()

        name, inputs = f"{module}.{layout.values}", rows.input_bytes
        if layout.has_block_axis:
            inputs = slice(rows.inputs.start // block.inputs, rows.inputs.stop // block.inputs)
        codes = self._load(name, region.columns, inputs).view(torch.uint8).flatten(1)
        if layout.value_type == "int8":
            codes ^= _SIGN
        scales, zeros = table(self._scales(f"{module}.{layout.scale}")), None
        if self._has_zeros(module, layout):
            zeros = table(self._load(f"{module}.{_ZERO_POINT}").view(torch.uint8) ^ _SIGN)
        if layout.global_scale:
            unit = self._global_scale(module, layout)
            return rows.matrix(codes, _nested(scales, unit), zeros, codebook)
        return rows.matrix(codes, scales, zeros, codebook)

    def _scales(self, name: str) -> Tensor:
        stored = self._load(name)
        if stored.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            return stored
        try:
            return e8m0_scales(stored.view(torch.uint8))
        except ValueError as error:
            raise self._tensors.invalid(name, _NOT_FINITE) from error

    def _load(self, name: str, *part: slice | Tensor) -> Tensor:
        """Refuses floats that are not finite, which the kernels would not notice in E4M3."""
        dtype = self._tensors.header(name).dtype
        if dtype in FLOATS:
            return self._tensors.load_finite(name, part)
        tensor = self._tensors.load(name, part)
        if dtype == "F8_E4M3" and _has_nan(tensor):
            raise self._tensors.invalid(name, _NOT_FINITE)
        return tensor

    def _global_scale(self, module: str, layout: Layout) -> Tensor:
        name = f"{module}.{layout.global_scale}"
        stored = self._load(name).float().reshape(())
        factor = 1 / stored if layout.divides_by_global_scale else stored
        if not factor.isfinite():
            raise self._tensors.invalid(name, f"is {stored:g}, which cannot be divided by")
        return factor

    def _has_zeros(self, module: str, layout: Layout) -> bool:
        is_stored = layout.value_type == "int8" and f"{module}.{_ZERO_POINT}" in self._tensors
        return is_stored or layout.needs_zero_point

    def _names(self, module: str, layout: Layout) -> list[str]:
        zero_point = _ZERO_POINT if self._has_zeros(module, layout) else None
        suffixes = (layout.values, layout.scale, layout.global_scale, zero_point)
        return [f"{module}.{suffix}" for suffix in suffixes if suffix]

    def _layout(self, module: str, inputs: int, outputs: int) -> Layout:
        fitting: dict[Block, Layout] = {}
        errors = []
        for layout in self.layouts:
            try:
                self._check(module, layout, inputs, outputs)
                block = Block(min(layout.block.outputs, outputs), min(layout.block.inputs, inputs))
                fitting[block] = layout
            except UserError as error:
                errors.append((self._likeness(module, layout), error))
        if not fitting:
            raise max(errors, key=lambda each: each[0])[1]
        if len(fitting) > 1:
            sizes = " or ".join(f"{block.outputs} by {block.inputs}" for block in fitting)
            raise UserError(
                f"The tensors of {module} fit blocks of {sizes}, and the quantization settings "
                "have both; remove the one that is not used"
            )
        return fitting.popitem()[1]

    def _likeness(self, module: str, layout: Layout) -> tuple[bool, int]:
        """Ranks the layouts that do not fit, so that the error is about the intended one."""
        values, *others = self._names(module, layout)
        dtype = self._tensors.header(values).dtype if values in self._tensors else None
        return dtype == _VALUE_TYPES[layout.value_type][1], sum(
            map(self._tensors.__contains__, others)
        )

    def _check(self, module: str, layout: Layout, inputs: int, outputs: int) -> None:
        name, block = f"{module}.{layout.values}", layout.block
        bits, dtype, _ = _VALUE_TYPES[layout.value_type]
        grid = _grid(block, inputs, outputs)
        width = (grid[1], block.inputs // 2) if layout.has_block_axis else (inputs * bits // 8,)
        self._tensors.check(name, (outputs, *width), (dtype,))
        if bits == 4 and inputs % block.inputs:
            raise self._tensors.invalid(
                name, f"has rows that are not whole blocks of {block.inputs}"
            )
        self._check_table(f"{module}.{layout.scale}", grid, layout.scale_dtypes)
        if layout.global_scale:
            self._check_table(f"{module}.{layout.global_scale}", (1,), FLOATS)
        if self._has_zeros(module, layout):
            self._check_table(f"{module}.{_ZERO_POINT}", grid, ("I8",))
        self._check_stacked(name, block, outputs)

    def _check_table(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> None:
        stored = self._tensors.header(name).shape
        self._tensors.check(
            name, stored if _squeezed(stored) == _squeezed(shape) else shape, dtypes
        )

    def _check_stacked(self, name: str, block: Block, outputs: int) -> None:
        """A stack's scales are split as its values are, so the cut must be between blocks."""
        header = self._tensors.header(name)
        is_split = header.expert is not None and ".gate_up_proj" in header.stored_name
        if is_split and block.outputs < 2 * outputs and outputs % block.outputs:
            raise UserError(
                f"The blocks of {header.stored_name} in {header.path} straddle its gate and up "
                "projections, which is not supported; use a copy with the experts stored apart"
            )


def _grid(block: Block, inputs: int, outputs: int) -> tuple[int, int]:
    return -(-outputs // block.outputs), -(-inputs // block.inputs)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _has_nan(e4m3: Tensor) -> bool:
    """0x7F is the largest int8 and 0xFF the largest uint8, so this needs no copy of the matrix."""
    return bool(e4m3.view(torch.int8).max() == 0x7F or e4m3.view(torch.uint8).max() == 0xFF)


def _nested(codes: Tensor, unit: Tensor) -> NestedScales:
    """Each column gets the unit, since matrices with different ones may be fused."""
    return NestedScales(codes, unit.repeat(1, codes.shape[1]), len(codes))
