"""Records linear layers: the GEMMs, and the transforms and rounding around them."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from text_generation_server._kernels import Buffer, Int16Buffer, Matrix, Op, Q8Buffer
from text_generation_server.backends.cpu.arrays import Floats, optional_floats
from text_generation_server.backends.cpu.matrices import Repacker
from text_generation_server.backends.cpu.recorder import Recorder
from text_generation_server.backends.cpu.transforms import (
    input_transform,
    shares_input_transform,
    split_output,
)
from text_generation_server.backends.cpu.weights import activation_fields
from text_generation_server.backends.specs import LinearWeights, MlpWeights
from text_generation_server.weights import BLOCK_ROWS, Weight

Recorded = Callable[[Recorder, Tensor], Tensor]
"""An operation that has its weights, and submits itself to the recorder that it is given."""

_Rounded = Q8Buffer | Int16Buffer
_Operands = list[tuple[Matrix, Tensor | _Rounded]]
"""Matrices and their inputs. While the list lives, no input's buffer is reused."""


def linear(weights: LinearWeights, repacker: Repacker) -> Recorded:
    operands, (bias, transform) = _operands(weights.matrices, repacker), split_output(weights)
    width = sum(matrix.out_features for matrix in weights.matrices)

    def project(recorder: Recorder, x: Tensor) -> Tensor:
        if transform is None:
            return _gemm(recorder, operands(recorder, x), bias, x, width)
        stored_columns = sum(part.stored_columns for part in transform.parts)
        stored = _gemm(recorder, operands(recorder, x), bias, x, stored_columns)
        return recorder.map(partial(Op.transform_output, transform), stored, width=width)

    return project


def fused_mlp(mlp: MlpWeights, repacker: Repacker) -> Recorded | None:
    """An MLP whose first GEMM also activates and rounds, or None if the weights do not allow it."""
    up, activation, down = mlp
    (last, *others), (up_bias, up_transform) = down.matrices, split_output(up)
    whole_blocks = all(matrix.out_features % BLOCK_ROWS == 0 for matrix in up.matrices)
    takes_blocks = repacker.takes_q8(last) and input_transform(last) is None
    if others or up_transform or not (whole_blocks and takes_blocks):
        return None
    operands, fields = _operands(up.matrices, repacker), activation_fields(activation)
    repacked, down_bias = repacker.repack(last), optional_floats(down.bias)
    intermediate_size, width = last.in_features, last.out_features

    def feed_forward(recorder: Recorder, x: Tensor) -> Tensor:
        shape = recorder.shape(x)._replace(width=intermediate_size)
        blocks = recorder.allocate_q8(shape, "activated")
        gemms = _native(recorder, operands(recorder, x))
        recorder.submit(Op.activated_linear(gemms, up_bias, fields, blocks))
        return _gemm(recorder, [(repacked, blocks)], down_bias, x, width)

    return feed_forward


def _operands(
    matrices: Sequence[Weight], repacker: Repacker
) -> Callable[[Recorder, Tensor], _Operands]:
    """Matrices that read their input alike share one transformed and quantized copy of it."""

    def read_alike(first: Weight, second: Weight) -> bool:
        roundings = repacker.takes_q8, repacker.takes_int16
        is_rounded_alike = all(takes(first) == takes(second) for takes in roundings)
        return is_rounded_alike and shares_input_transform(first, second)

    readers = [next(m for m in matrices if read_alike(m, matrix)) for matrix in matrices]
    distinct = list(dict.fromkeys(readers))
    preparations = [_preparation(reader, index, repacker) for index, reader in enumerate(distinct)]
    repacked = list(map(repacker.repack_for_gemm, matrices))
    indices = list(map(distinct.index, readers))

    def pair_with_inputs(recorder: Recorder, x: Tensor) -> _Operands:
        inputs = [prepare(recorder, x) for prepare in preparations]
        return [(matrix, inputs[index]) for matrix, index in zip(repacked, indices, strict=True)]

    return pair_with_inputs


def _preparation(
    matrix: Weight, index: int, repacker: Repacker
) -> Callable[[Recorder, Tensor], Tensor | _Rounded]:
    """What turns an input into the form that `matrix` multiplies."""
    transform, quantizes = input_transform(matrix), repacker.takes_q8(matrix)
    takes_int16 = repacker.takes_int16(matrix)
    stored_rows = None if matrix.permutation is None else len(matrix.permutation)

    def prepare(recorder: Recorder, x: Tensor) -> Tensor | _Rounded:
        if transform is not None:
            x = recorder.map(partial(Op.transform_input, transform), x, width=stored_rows)
        if takes_int16:
            shape = recorder.shape(x)
            rows = recorder.scratch((shape, "int16", index), lambda: Int16Buffer(*shape))
            recorder.submit(Op.round_to_int16(recorder.buffer(x), rows))
            return rows
        if not quantizes:
            return x
        blocks = recorder.allocate_q8(recorder.shape(x), index)
        recorder.submit(Op.quantize(recorder.buffer(x), blocks))
        return blocks

    return prepare


def _native(recorder: Recorder, operands: _Operands) -> list[tuple[Matrix, Buffer | _Rounded]]:
    return [(m, recorder.buffer(x) if isinstance(x, Tensor) else x) for m, x in operands]


def _gemm(
    recorder: Recorder, operands: _Operands, bias: Floats | None, x: Tensor, width: int
) -> Tensor:
    native = _native(recorder, operands)
    return recorder.map(lambda _, output: Op.linear(native, bias, output), x, width=width)
