"""The array library that the logit processors run on: NumPy on the CPU, and torch on a GPU.

The CPU avoids torch because a call takes tens of microseconds once the weights have evicted its
code from the caches. Indexing and arithmetic read the same in both; this module has the rest.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from text_generation_server.backends.device import Device

Array: TypeAlias = Any
"""A NumPy array for `HostArrays`, and a tensor for `DeviceArrays`."""


class HostArrays:
    xp: Any = np
    torch_device = torch.device("cpu")

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def take_rows(self, table: Array, indices: Array) -> Array:
        return table.take(indices, axis=0)

    def add_to_rows(self, matrix: Array, rows: Sequence[int], addends: Array) -> None:
        for row, addend in zip(rows, addends, strict=True):
            matrix[row] += addend


class DeviceArrays:
    """The same operations, none of which waits for the device."""

    xp: Any = torch

    def __init__(self, device: Device) -> None:
        self._device, self.torch_device = device, device.torch_device

    def upload(self, array: NDArray[Any]) -> Array:
        return self._device.upload(torch.from_numpy(array))

    def take_rows(self, table: Array, indices: Array) -> Array:
        return table[indices.int()]

    def add_to_rows(self, matrix: Array, rows: Sequence[int], addends: Array) -> None:
        matrix.index_add_(0, self.upload(np.array(rows)), addends)
