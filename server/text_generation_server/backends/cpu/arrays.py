"""Tensors as the NumPy arrays that the kernels take."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Indices = NDArray[np.uint32]
Bytes = NDArray[np.uint8]


def floats(vector: Tensor) -> Floats:
    return vector.float().numpy()


def optional_floats(vector: Tensor | None) -> Floats | None:
    return None if vector is None else floats(vector)


def optional_indices(vector: Tensor | None) -> Indices | None:
    return None if vector is None else vector.numpy().astype(np.uint32)


def row_bytes(table: Tensor) -> Bytes:
    """NumPy has no bfloat16 or FP8, so tables of any type cross as the bytes of each row."""
    return table.contiguous().flatten().view(torch.uint8).view(len(table), -1).numpy()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
