"""What the kernels do to a row before and after a GEMM: permutations and Hadamard transforms."""

from typing import NamedTuple

from text_generation_server.backends.cpu.arrays import (
    Floats,
    Indices,
    floats,
    optional_floats,
    optional_indices,
)
from text_generation_server.backends.specs import LinearWeights
from text_generation_server.backends.weight_cache import hadamard_scales
from text_generation_server.weights import Weight
from text_generation_server.weights.base import shares_permutation


class InputTransform(NamedTuple):
    order: Indices | None
    """The input that each stored row multiplies."""
    hadamard_scales: Floats | None
    """Each stored row's factor, which the Hadamard transform follows."""


class OutputPart(NamedTuple):
    stored_columns: int
    hadamard_scales: Floats | None
    """Each stored column's factor, which follows the Hadamard transform."""
    columns: Indices | None
    """The stored column of each output."""


class OutputTransform(NamedTuple):
    parts: list[OutputPart]
    bias: Floats | None


def input_transform(matrix: Weight) -> InputTransform | None:
    order = optional_indices(matrix.permutation)
    if scales := hadamard_scales(matrix):
        return InputTransform(order, floats(scales.input_scales))
    return None if order is None else InputTransform(order, None)


def shares_input_transform(first: Weight, second: Weight) -> bool:
    """A trellis matrix has input scales of its own."""
    has_scales = hadamard_scales(first) or hadamard_scales(second)
    return first is second or (not has_scales and shares_permutation(first, second))


def split_output(weights: LinearWeights) -> tuple[Floats | None, OutputTransform | None]:
    """The bias that the GEMM adds, and the transform after it. One of the two has the bias."""
    bias = optional_floats(weights.bias)
    if not any(map(hadamard_scales, weights.matrices)):
        return bias, None
    return None, OutputTransform(list(map(_output_part, weights.matrices)), bias)


def _output_part(matrix: Weight) -> OutputPart:
    if (scales := hadamard_scales(matrix)) is None:
        return OutputPart(matrix.out_features, None, None)
    factors = floats(scales.output_scales)
    return OutputPart(len(factors), factors, optional_indices(scales.columns))
