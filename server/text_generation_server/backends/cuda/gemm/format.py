"""What the kernels must know of a packed matrix when they are compiled."""

from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from text_generation_server.backends.cuda.gemm.codebook import Decoder
from text_generation_server.weights import WIDTHS, CodedScales, NestedScales, PackedWeight

UNIT_COLUMNS = 32
"""Coded scales keep one unit for this many columns."""

Storage = Literal["coded", "int8", "e4m3", "e8m0", "float16", "bfloat16", "float32"]
"""The type of a table's entries on the device. An e8m0 is the exponent field of a float32."""

STORAGE_BITS: dict[Storage, int] = {
    "coded": 4,
    "int8": 8,
    "e4m3": 8,
    "e8m0": 8,
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
}


@dataclass(frozen=True)
class Format:
    """Matrices of one format share their binaries, and can share a launch.

    Triton keys its cache by this object's text, so kernels must read only its fields.
    """

    widths: tuple[int, ...]
    """The kernels have a loop for each, in falling order."""
    decoder: Decoder
    scales: Storage | None
    """Offsets are stored alike. None if a column has only one scale, which becomes its factor."""
    units: Storage | None
    """The second level of nested scales. A column's only unit may become its factor."""
    scales_per_block: int
    has_zeros: bool
    has_offsets: bool
    has_factors: bool

    @classmethod
    def of(cls, matrix: PackedWeight) -> "Format":
        if matrix not in _FORMATS:
            _FORMATS[matrix] = _format_of(matrix)
        return _FORMATS[matrix]

    @property
    def table_words(self) -> int:
        """How many words of the tables a thread loads for its four columns in each step."""
        terms = 1 + self.has_offsets
        loads = [self.scales] * terms * self.scales_per_block + [self.units] * terms
        words = sum(-(-STORAGE_BITS[storage] // 8) for storage in loads if storage)
        return words + self.has_zeros + (self.scales == "coded")


# Finding a format can take a pass over the scales, and loading asks for it several times.
_FORMATS: WeakKeyDictionary[PackedWeight, Format] = WeakKeyDictionary()


def _format_of(matrix: PackedWeight) -> Format:
    own = {group.bits for group in matrix.groups}
    # A GPTQ or AWQ model has one width. An EXL2 model has many mixes, and gets every loop.
    is_mixed = len(own) > 1 or (isinstance(matrix.scales, CodedScales) and matrix.codebook is None)
    decoder, has_offsets = Decoder.of(matrix.codebook), matrix.offsets is not None
    is_linear = matrix.codebook is None and not has_offsets
    scales, units = _storage(matrix, decoder, is_linear)
    return Format(
        widths=tuple(sorted(WIDTHS if is_mixed else own, reverse=True)),
        decoder=decoder,
        scales=scales,
        units=units,
        scales_per_block=matrix.scales_per_group,
        has_zeros=matrix.zeros is not None,
        has_offsets=has_offsets,
        # An integer times a float16 is as precise in float16 as the checkpoint's own tools make it.
        has_factors=not (is_linear and scales in ("coded", "float16")),
    )


def _storage(
    matrix: PackedWeight, decoder: Decoder, is_linear: bool
) -> tuple[Storage | None, Storage | None]:
    """The narrowest types that hold the scales and their units exactly."""
    scales, tables = matrix.scales, [matrix.scales, matrix.offsets]
    if isinstance(scales, CodedScales):
        return "coded" if is_linear and _units_are_shared(scales.units) else "float16", None
    if isinstance(scales, NestedScales):
        if scales.span % matrix.scales_per_group and len(scales.units) > 1:
            return "float32", None  # A block's two scales have different units.
        units = _float_storage([it.units for it in tables if isinstance(it, NestedScales)])
        if scales.codes.dtype == torch.int8:
            return "int8", units
        # An E2M1 times an E4M3 is exact in float16.
        return "e4m3", None if decoder.method == "e2m1" and len(scales.units) == 1 else units
    stored = _float_storage([it for it in tables if isinstance(it, Tensor)])
    if is_linear and stored == "float16":
        return stored, None
    if len(scales) == 1 and matrix.offsets is None:
        return None, None
    if is_linear and torch.equal(scales.half().float(), scales.float()):
        return "float16", None
    if decoder.method == "e2m1" and (scales.float().frexp().mantissa == 0.5).all():
        return "e8m0", None
    return stored, None


def _float_storage(tables: list[Tensor]) -> Storage:
    dtypes = {table.dtype for table in tables}
    if dtypes == {torch.float16}:
        return "float16"
    return "bfloat16" if dtypes == {torch.bfloat16} else "float32"


def _units_are_shared(units: Tensor) -> bool:
    if units.stride(1) == 0:
        return True
    shared = units[:, ::UNIT_COLUMNS].repeat_interleave(UNIT_COLUMNS, dim=1)
    return torch.equal(units, shared[:, : units.shape[1]])
