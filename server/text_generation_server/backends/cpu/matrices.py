"""Hands each encoding's matrices to the kernels, which copy them into their own layout."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from loguru import logger
from torch import Tensor

from text_generation_server._kernels import Arena, Engine, Matrix
from text_generation_server.backends.cpu.arrays import Bytes, dtype_name, row_bytes
from text_generation_server.backends.weight_cache import CachedWeight
from text_generation_server.weights import (
    BLOCK_ROWS,
    CodedScales,
    DenseWeight,
    NestedScales,
    PackedWeight,
    TrellisWeight,
    Weight,
)
from text_generation_server.weights.scales import Scales

_LARGEST_LEVEL = 127
_ROUNDED_BITS = 8 + 8 / 32 + 32 / 256
"""What a rounded weight takes, with its shares of a block's scale and a super-block's unit."""

_KEEP_EXACT = "--dtype float32 keeps them as stored, at a cost in speed"


class _Table(NamedTuple):
    """Scales or offsets. With `codes`, `floats` has their units."""

    floats: Bytes
    float_dtype: str
    codes: tuple[Bytes, str, int] | None
    """The codes, their type, and how many of their rows share a row of units."""


class _Values(NamedTuple):
    """How a code makes a weight. At most one field is set."""

    zeros: Bytes | None = None
    offsets: _Table | None = None
    codebook: tuple[list[float], float] | None = None
    """The values, and the step to whose multiples the integer GEMM rounds them."""
    is_e4m3: bool = False


class _Rounding(NamedTuple):
    """For the log: which of a matrix's values the kernels do not take exactly."""

    name: str | None = None
    """The kind of its weights, if each is rounded to 8 bits."""
    weights: int = 0
    stored_bytes: int = 0
    codebook_error: float = 0.0


def _repack_dense(matrix: DenseWeight) -> Matrix:
    weight = _widened_unless(matrix.weight, torch.float16, torch.bfloat16)
    return Matrix.dense(row_bytes(weight), dtype_name(weight))


def _repack_packed(matrix: PackedWeight) -> Matrix:
    scales, has_half_blocks = _table(matrix.scales), matrix.scales_per_group == 2
    return Matrix.packed(
        row_bytes(matrix.words), matrix.groups, scales, has_half_blocks, _values(matrix)
    )


def _repack_trellis(matrix: TrellisWeight) -> Matrix:
    shape = matrix.stored_rows, matrix.stored_columns
    return Matrix.trellis(row_bytes(matrix.trellis), *shape, matrix.codebook)


KERNELS: dict[str, Callable[[Any], Matrix]] = {
    DenseWeight.encoding: _repack_dense,
    PackedWeight.encoding: _repack_packed,
    TrellisWeight.encoding: _repack_trellis,
}


class Repacker:
    """Repacks each weight once, so that a tied embedding table serves both its uses.

    With `quantizes_inputs`, some weights are rounded to 8 bits for the integer GEMM.
    """

    def __init__(self, engine: Engine, quantizes_inputs: bool) -> None:
        self.quantizes_inputs = quantizes_inputs
        self.rounds_dense = False
        """Whether the GEMMs of dense weights run in 16-bit integers."""
        self._engine, self._has_rounded_dense = engine, False
        self._repacked: WeakKeyDictionary[Weight, Matrix] = WeakKeyDictionary()
        self._codebook_error = 0.0
        self._rounded_weights: Counter[str] = Counter()
        self._stored_bytes: Counter[str] = Counter()

    def repack(self, weight: Weight) -> Matrix:
        if weight not in self._repacked:
            if isinstance(weight, CachedWeight):
                matrix, rounding = weight.repacked(self.quantizes_inputs, self._repack)
            else:
                matrix, rounding = self._repack(weight)
            self._repacked[weight] = matrix
            self._count(*rounding)
        return self._repacked[weight]

    def repack_for_gemm(self, weight: Weight) -> Matrix:
        if not self.takes_int16(weight):
            return self.repack(weight)
        self._has_rounded_dense = True
        if isinstance(weight, CachedWeight):
            return weight.repacked("int16", self._round_to_int16)[0]
        return self._round_to_int16(weight)[0]

    def takes_q8(self, weight: Weight) -> bool:
        """Whether the inputs of `weight` are quantized to 8 bits."""
        is_dense = weight.encoding == DenseWeight.encoding
        return self.quantizes_inputs and not is_dense and self.repack(weight).takes_q8

    def takes_int16(self, weight: Weight) -> bool:
        is_dense = weight.encoding == DenseWeight.encoding
        return self.rounds_dense and is_dense and weight.in_features % BLOCK_ROWS == 0

    def log_rounding(self) -> None:
        """Says which of the checkpoint's values the kernels do not take exactly."""
        if self._has_rounded_dense:
            logger.info(
                f"Rounding dense weights and their inputs to 16-bit integers; {_KEEP_EXACT}"
            )
        if self._codebook_error:
            logger.info(
                f"Rounding the codebook's values to 8 bits, which moves none by more than "
                f"{self._codebook_error:.2%} of the largest; {_KEEP_EXACT}"
            )
        for name, count in self._rounded_weights.items():
            logger.info(
                f"Rounding the {name} weights to 8-bit integers, which take "
                f"{count * _ROUNDED_BITS / 8e6:,.1f} MB in place of "
                f"{self._stored_bytes[name] / 1e6:,.1f} MB; {_KEEP_EXACT}"
            )

    def _repack(self, weight: Weight, arena: Arena | None = None) -> tuple[Matrix, _Rounding]:
        rounding = _rounding_for_q8(weight) if self.quantizes_inputs else _Rounding()
        make = partial(KERNELS[weight.encoding], weight)
        if rounding.name is not None:  # The exact matrix is dropped, so it stays out of the arena.
            make = partial(self._engine.round_to_bytes, make())
        return make() if arena is None else arena.build(make), rounding

    def _round_to_int16(self, weight: Weight, arena: Arena | None = None) -> tuple[Matrix, None]:
        make = partial(self._engine.round_to_int16, KERNELS[weight.encoding](weight))
        return make() if arena is None else arena.build(make), None

    def _count(self, name: str | None, weights: int, stored_bytes: int, error: float) -> None:
        self._codebook_error = max(self._codebook_error, error)
        if name is not None:
            self._rounded_weights[name] += weights
            self._stored_bytes[name] += stored_bytes


def _rounding_for_q8(weight: Weight) -> _Rounding:
    """Of the trellis codebooks, only `mul1` has an integer GEMM."""
    if isinstance(weight, TrellisWeight) and weight.codebook != "mul1":
        count = weight.stored_rows * weight.stored_columns
        return _Rounding(weight.codebook, count, weight.trellis.nbytes)
    if isinstance(weight, PackedWeight) and weight.is_fp8:
        return _Rounding("FP8", weight.words.nbytes, weight.words.nbytes)
    if isinstance(weight, PackedWeight) and weight.codebook is not None:
        return _Rounding(codebook_error=_integer_step(weight.codebook)[1])
    return _Rounding()


def _integer_step(codebook: Tensor) -> tuple[float, float]:
    """The step whose 8-bit multiples come closest to the values, and the largest relative error.

    Of exact steps it is the longest, since small multiples take a faster dot product.
    """
    values = codebook.double()
    largest = float(values.abs().max())
    steps = largest / torch.arange(1, _LARGEST_LEVEL + 1, dtype=torch.float64)[:, None]
    errors = ((values / steps).round() * steps - values).abs().amax(dim=1)
    best = int(errors.argmin())
    return float(steps[best]), float(errors[best]) / largest


def _values(matrix: PackedWeight) -> _Values:
    if matrix.is_fp8:
        return _Values(is_e4m3=True)
    if matrix.codebook is not None:
        return _Values(codebook=(matrix.codebook.tolist(), _integer_step(matrix.codebook)[0]))
    if matrix.offsets is not None:
        return _Values(offsets=_table(matrix.offsets))
    return _Values(zeros=None if matrix.zeros is None else row_bytes(matrix.zeros))


def _table(scales: Scales) -> _Table:
    if isinstance(scales, Tensor):
        floats, codes = scales, None
    elif isinstance(scales, CodedScales):
        floats, codes = scales.units, (row_bytes(scales.codes), "uint8", 1)
    elif span := _power_of_two_span(scales):
        floats, codes = scales.units, (row_bytes(scales.codes), dtype_name(scales.codes), span)
    else:
        floats, codes = scales.float(), None
    floats = _widened_unless(floats, torch.float16)
    return _Table(row_bytes(floats), dtype_name(floats), codes)


def _power_of_two_span(scales: NestedScales) -> int | None:
    """The kernels find a row's units with a shift. A table's only span may be made longer."""
    span = 1 << (scales.span - 1).bit_length()
    return span if span == scales.span or len(scales.units) == 1 else None


def _widened_unless(tensor: Tensor, *native: torch.dtype) -> Tensor:
    return tensor if tensor.dtype in native else tensor.float()
