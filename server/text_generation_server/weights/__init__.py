"""The encodings of a weight matrix. Every checkpoint format is translated into one of them."""

from text_generation_server.weights.base import Weight
from text_generation_server.weights.dense import DenseWeight
from text_generation_server.weights.packed import (
    BLOCK_ROWS,
    WIDTHS,
    Group,
    PackedWeight,
    RowSlice,
)
from text_generation_server.weights.scales import CodedScales, NestedScales
from text_generation_server.weights.trellis import TrellisWeight

__all__ = [
    "BLOCK_ROWS",
    "WIDTHS",
    "CodedScales",
    "DenseWeight",
    "Group",
    "NestedScales",
    "PackedWeight",
    "RowSlice",
    "TrellisWeight",
    "Weight",
]
