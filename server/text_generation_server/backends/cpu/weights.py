"""Hands weights to the kernels, which copy them into their own layout."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from text_generation_server import _kernels
from text_generation_server.backends.base import Activation, LowRank, Mlp, Weights
from text_generation_server.weights import (
    BLOCK_ROWS,
    CodedScales,
    DenseMatrix,
    Group,
    Matrix,
    PackedMatrix,
)

Floats = NDArray[np.float32]
Order = NDArray[np.uint32]

_COLUMNS_AT_ONCE = 256


def repack(matrix: Matrix) -> _kernels.Matrix:
    if isinstance(matrix, DenseMatrix):
        weight = _widened_unless(matrix.weight, torch.float16, torch.bfloat16)
        return _kernels.Matrix.dense(_bytes(weight), _dtype_name(weight))
    if isinstance(matrix.scales, CodedScales):
        scales, codes = matrix.scales.units, _bytes(matrix.scales.codes)
    else:
        scales, codes = _widened_unless(matrix.scales, torch.float16), None
    zeros = None if matrix.zeros is None else _bytes(matrix.zeros)
    return _kernels.Matrix.packed(
        _bytes(matrix.words), matrix.groups, _bytes(scales), _dtype_name(scales), codes, zeros
    )


def repack_expert(mlp: Mlp, rounds: bool) -> _kernels.Expert:
    """With `rounds`, the inputs of its packed matrices are rounded to 8 bits."""
    features, fields = mlp.up.matrices[0].in_features, activation_fields(mlp.activation)
    return _kernels.Expert(features, _projection(mlp.up), fields, _projection(mlp.down), rounds)


def repack_low_rank(updates: Sequence[LowRank]) -> _kernels.Lora:
    return _kernels.Lora(
        [
            (adapter, first_column, floats(a.T.contiguous()), floats(b.T.contiguous()))
            for adapter, first_column, a, b in updates
        ]
    )


def input_order(matrix: Matrix) -> Order | None:
    if isinstance(matrix, DenseMatrix) or matrix.permutation is None:
        return None
    return matrix.permutation.numpy().astype(np.uint32)


def activation_fields(activation: Activation) -> tuple[str, bool, Floats | None]:
    return activation.kind, activation.gated, optional_floats(activation.factors)


def round_to_bytes(matrix: DenseMatrix) -> PackedMatrix:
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
    return PackedMatrix(words, (Group(BLOCK_ROWS, 8),) * len(scales), scales, None, None, rows)


def floats(vector: Tensor) -> Floats:
    return vector.float().numpy()


def optional_floats(vector: Tensor | None) -> Floats | None:
    return None if vector is None else floats(vector)


def _projection(
    weights: Weights,
) -> tuple[list[tuple[_kernels.Matrix, Order | None]], Floats | None]:
    parts = [(repack(matrix), input_order(matrix)) for matrix in weights.matrices]
    return parts, optional_floats(weights.bias)


def _widened_unless(tensor: Tensor, *native: torch.dtype) -> Tensor:
    return tensor if tensor.dtype in native else tensor.float()


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _bytes(table: Tensor) -> NDArray[np.uint8]:
    return table.contiguous().flatten().view(torch.uint8).view(len(table), -1).numpy()
