"""bitsandbytes' NF4 and FP4. The [N, K] matrix is flattened to n values, in blocks of b:

weight                                 [n / 2] bytes  two codes each, the high nibble first
weight.quant_map                       float [16]     the value of each code
weight.absmax                          float [n / b]  each block's scale
weight.quant_state.bitsandbytes__TYPE  uint8          JSON with the shape and b

With double quantization, `absmax` holds uint8 codes, and the JSON adds an offset and a size c:

scale[j] = nested_quant_map[absmax[j]] * nested_absmax[j // c] + nested_offset
"""

import json
import math
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats.row_range import RowRange, padded_order
from text_generation_server.checkpoint.formats.schemes import bitsandbytes_type
from text_generation_server.checkpoint.matrix_header import MatrixHeader
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.checkpoint.tensors import FLOATS, TensorFiles
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import BLOCK_ROWS, PackedWeight

_BITS = 4
_SMALLEST_GROUP = BLOCK_ROWS // 2
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8}
"""`bnb_4bit_quant_storage` labels the same bytes with any of these types."""
_NESTED = ("nested_absmax", "nested_quant_map")


class _Module(NamedTuple):
    """A module whose tensors have been checked."""

    name: str
    """That of its `weight`, which the other tensors' names extend."""
    state: Config
    codebook: Tensor
    group_size: int
    """Blocks run across rows. This many inputs of a row always lie within one."""

    @property
    def is_nested(self) -> bool:
        return "nested_blocksize" in self.state


class BitsandbytesReader:
    row_alignment = PackedWeight.row_alignment

    def __init__(self, tensors: TensorFiles, settings: Config) -> None:
        self._tensors = tensors
        self._state_suffix = f"quant_state.bitsandbytes__{bitsandbytes_type(settings)}"

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        return padded_order(in_features)

    def header(self, module: str, in_features: int, out_features: int) -> MatrixHeader:
        stored = self._check(module, in_features, out_features)
        suffixes = ["absmax", "quant_map", self._state_suffix, *(_NESTED * stored.is_nested)]
        size = self._tensors.measure([stored.name, *(f"{stored.name}.{each}" for each in suffixes)])
        rows = RowRange(in_features, stored.group_size, _BITS)
        return rows.header(size, rows.meta_table(out_features), codebook=stored.codebook)

    def matrix(
        self, module: str, in_features: int, out_features: int, region: WeightSlice
    ) -> PackedWeight:
        stored = self._check(module, in_features, out_features)
        rows = RowRange(in_features, stored.group_size, _BITS, region.rows)
        pairs = self._tensors.load(stored.name).view(torch.uint8).view(out_features, -1)
        pairs = pairs[region.columns, rows.input_bytes]
        row_starts = torch.arange(out_features)[region.columns] * in_features
        blocks = (rows.first_inputs[:, None] + row_starts) // stored.state.size("blocksize")
        scales = self._scales(stored)[blocks]
        return rows.matrix(pairs << _BITS | pairs >> _BITS, scales, codebook=stored.codebook)

    def _scales(self, module: _Module) -> Tensor:
        """float32 [blocks]."""
        name, load = f"{module.name}.absmax", self._tensors.load_finite
        if not module.is_nested:
            return load(name).float()
        units, values = (load(f"{module.name}.{suffix}").float() for suffix in _NESTED)
        codes = self._tensors.load(name).int()
        units = units[torch.arange(len(codes)) // module.state.size("nested_blocksize")]
        scales = values[codes] * units + module.state.number("nested_offset")
        if not scales.isfinite().all():
            raise self._tensors.invalid(name, "gives scales that are not finite")
        return scales

    def _check(self, module: str, inputs: int, outputs: int) -> _Module:
        tensors, name = self._tensors, f"{module}.weight"
        state = self._state(f"{name}.{self._state_suffix}")
        if state.values.get("shape") != [outputs, inputs]:
            raise state.invalid("shape", f"{[outputs, inputs]}, as config.json has it")
        block_size = state.size("blocksize")
        group_size = math.gcd(inputs, block_size)
        if group_size % _SMALLEST_GROUP:
            raise UserError(
                f"{name} in {tensors.header(name).path} has rows of {inputs} values in blocks of "
                f"{block_size}, and both must be multiples of {_SMALLEST_GROUP}; "
                "serve the dense original with --quantize"
            )
        if group_size % BLOCK_ROWS:
            group_size = _SMALLEST_GROUP
        item_bytes = _STORAGE_BYTES.get(tensors.header(name).dtype, 1)
        tensors.check(name, (outputs * inputs // 2 // item_bytes, 1), tuple(_STORAGE_BYTES))
        stored = _Module(name, state, self._codebook(f"{name}.quant_map"), group_size)
        blocks = -(-outputs * inputs // block_size)
        tensors.check(f"{name}.absmax", (blocks,), ("U8",) if stored.is_nested else FLOATS)
        if stored.is_nested:
            state.number("nested_offset")
            super_blocks = -(-blocks // state.size("nested_blocksize"))
            tensors.check(f"{name}.nested_absmax", (super_blocks,), FLOATS)
            tensors.check(f"{name}.nested_quant_map", (256,), FLOATS)
        return stored

    def _state(self, name: str) -> Config:
        text = self._tensors.read(name, (None,), ("U8",)).numpy().tobytes()
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._tensors.invalid(name, "is not JSON") from error
        if not isinstance(values, dict):
            raise self._tensors.invalid(name, "is not a JSON object")
        return Config(values, f"{name} of {self._tensors.header(name).path}")

    def _codebook(self, name: str) -> Tensor:
        self._tensors.check(name, (1 << _BITS,), FLOATS)
        codebook = self._tensors.load_finite(name).float()
        if codebook.all():  # Padding needs a code for it.
            raise self._tensors.invalid(name, "has no zero")
        if not codebook.any():
            raise self._tensors.invalid(name, "has only zeros")
        return codebook
