"""Hands weights to the kernels, which copy them into their own layout."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from text_generation_server import _kernels
from text_generation_server.backends.specs import Activation, LinearWeights, LoraWeights, MlpWeights
from text_generation_server.weights import (
    BLOCK_ROWS,
    CodedScales,
    DenseWeight,
    Group,
    PackedWeight,
    Weight,
)

Floats = NDArray[np.float32]
Order = NDArray[np.uint32]

_COLUMNS_AT_ONCE = 256


class Kernel(NamedTuple):
    """How the CPU multiplies by one weight encoding."""

    repack: Callable[[Any], _kernels.Matrix]
    takes_int8: bool
    """Whether its inputs are quantized to 8 bits, unless the dtype is float32."""


def _repack_dense(matrix: DenseWeight) -> _kernels.Matrix:
    weight = _widened_unless(matrix.weight, torch.float16, torch.bfloat16)
    return _kernels.Matrix.dense(_bytes(weight), _dtype_name(weight))


def _repack_packed(matrix: PackedWeight) -> _kernels.Matrix:
    if isinstance(matrix.scales, CodedScales):
        scales, codes = matrix.scales.units, _bytes(matrix.scales.codes)
    else:
        scales, codes = _widened_unless(matrix.scales, torch.float16), None
    zeros = None if matrix.zeros is None else _bytes(matrix.zeros)
    return _kernels.Matrix.packed(
        _bytes(matrix.words), matrix.groups, _bytes(scales), _dtype_name(scales), codes, zeros
    )


KERNELS = {
    DenseWeight.encoding: Kernel(_repack_dense, takes_int8=False),
    PackedWeight.encoding: Kernel(_repack_packed, takes_int8=True),
}


def repack(matrix: Weight) -> _kernels.Matrix:
    return KERNELS[matrix.encoding].repack(matrix)


def repack_expert(mlp: MlpWeights, quantizes_inputs: bool) -> _kernels.Expert:
    """With `quantizes_inputs`, the inputs of its packed matrices are rounded to 8 bits."""
    features, fields = mlp.up.matrices[0].in_features, activation_fields(mlp.activation)
    return _kernels.Expert(
        features, _projection(mlp.up), fields, _projection(mlp.down), quantizes_inputs
    )


def repack_lora(updates: Sequence[LoraWeights]) -> _kernels.Lora:
    return _kernels.Lora(
        [
            (lora_id, first_column, floats(a.T.contiguous()), floats(b.T.contiguous()))
            for lora_id, first_column, a, b in updates
        ]
    )


def input_order(matrix: Weight) -> Order | None:
    return None if matrix.permutation is None else matrix.permutation.numpy().astype(np.uint32)


def activation_fields(activation: Activation) -> tuple[str, bool, Floats | None]:
    return activation.act_fn, activation.gated, optional_floats(activation.factors)


def round_to_bytes(matrix: DenseWeight) -> PackedWeight:
    """8-bit values, with a scale for each block of rows in each column."""
    rows, columns = matrix.in_features, matrix.out_features
    words = torch.empty(rows // 4, columns, dtype=torch.int32)
    scales = torch.empty(rows // BLOCK_ROWS, columns, dtype=torch.float16)
    for start in range(0, columns, _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        blocks = matrix.weight[part].float().reshape(-1, len(scales), BLOCK_ROWS)
        steps = (blocks.abs().amax(dim=2, keepdim=True) / 127).half()
        levels = (blocks / steps).nan_to_num().round().clamp(-127, 127) + 128
        words[:, part] = levels.byte().flatten(1).view(torch.int32).T
        scales[:, part] = steps.squeeze(2).T
    return PackedWeight(words, (Group(BLOCK_ROWS, 8),) * len(scales), scales, None, None, rows)


def floats(vector: Tensor) -> Floats:
    return vector.float().numpy()


def optional_floats(vector: Tensor | None) -> Floats | None:
    return None if vector is None else floats(vector)


def _projection(
    weights: LinearWeights,
) -> tuple[list[tuple[_kernels.Matrix, Order | None]], Floats | None]:
    parts = [(repack(matrix), input_order(matrix)) for matrix in weights.matrices]
    return parts, optional_floats(weights.bias)


def _widened_unless(tensor: Tensor, *native: torch.dtype) -> Tensor:
    return tensor if tensor.dtype in native else tensor.float()


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _bytes(table: Tensor) -> NDArray[np.uint8]:
    return table.contiguous().flatten().view(torch.uint8).view(len(table), -1).numpy()
