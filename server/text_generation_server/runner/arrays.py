"""The array library that the logit processors run on: NumPy on the CPU, and torch on a GPU.

The CPU avoids torch because a call takes tens of microseconds once the weights have evicted its
code from the caches. Indexing and arithmetic read the same in both; this module has the rest.
"""

from collections.abc import Mapping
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

    def add_lookups(self, matrix: Array, table: Array, indices: Mapping[int, NDArray[Any]]) -> None:
        """Adds `table[indices[row]]`, flattened and cut to the matrix's width, to each row."""
        # One row at a time, so that the temporary stays in the processor's cache.
        for row, own in indices.items():
            matrix[row] += table.take(own, axis=0).ravel()[: matrix.shape[1]]


class DeviceArrays:
    """The same operations, none of which waits for the device."""

    xp: Any = torch

    def __init__(self, device: Device) -> None:
        self._device, self.torch_device = device, device.torch_device

    def upload(self, array: NDArray[Any]) -> Array:
        return self._device.upload(torch.from_numpy(array))

    def add_lookups(self, matrix: Array, table: Array, indices: Mapping[int, NDArray[Any]]) -> None:
        addends = table[self.upload(np.array(list(indices.values()))).int()].flatten(1)
        matrix.index_add_(0, self.upload(np.array(list(indices))), addends[:, : matrix.shape[1]])
