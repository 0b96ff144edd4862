"""What the kernels of the CUDA backend provide.

Everything that a bound kernel does can be captured in a CUDA graph: it never reads a tensor's
values on the host, and compiles nothing that its warm-up has not.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from text_generation_server.backends.specs import AttentionSpec
from text_generation_server.weights import PackedWeight


@dataclass(frozen=True)
class Target:
    """Where and in what types kernels run. Under Triton's interpreter the device is the CPU."""

    device: torch.device
    dtype: torch.dtype
    """Of the inputs of matrix products, and of attention. The residual stream is float32."""
    cache_dtype: torch.dtype
    capability: tuple[int, int]
    multiprocessors: int


@dataclass(frozen=True)
class DeviceBatch:
    """A batch as int32 tensors. A row or a span that only pads a graph's batch has length 1."""

    positions: Tensor
    """[tokens]"""
    cache_slots: Tensor
    """[tokens]: block * block size + offset, or -1 for a padding row, which is not stored."""
    query_starts: Tensor
    """[spans + 1]: each span's first row, then the number of tokens."""
    context_lengths: Tensor
    """[spans]: the positions that each span's last token sees, itself included."""
    block_tables: Tensor
    """[spans, entries]. Entries past a span's context are valid blocks with stale contents."""
    max_query_length: int
    max_context_length: int
    """An upper bound. In a graph it is the model's limit."""


Product = Callable[[Tensor, Tensor], None]
"""(x, output): writes `x @ matrix + bias` to `output`, whose rows may be a wider tensor's.

`x` is [tokens, inputs] in the target's dtype. `output` has that dtype or float32.
"""


class MatrixKernel(ABC):
    """One instance serves all of a model's matrices, and owns the scratch space that they share."""

    name: ClassVar[str]

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def refusal(self, matrix: PackedWeight) -> str | None:
        """Why it cannot multiply by `matrix`, or None if it can. It imports no optional package."""

    @abstractmethod
    def bind(self, matrix: PackedWeight, bias: Tensor | None) -> Product:
        """Copies the weights to the device, in the kernel's own layout, and keeps no other copy."""

    @abstractmethod
    def warm_up_token_counts(self) -> Sequence[int]:
        """Multiplying that many tokens by a matrix compiles all that it will ever need."""


class AttentionKernel(ABC):
    name: ClassVar[str]
    block_size: ClassVar[int]
    """Block sizes that are a multiple of this work."""
    capturable: ClassVar[bool] = True
    """Only the last resort may read values on the host, which rules out graphs."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def refusal(self, spec: AttentionSpec) -> str | None:
        """Why it cannot run `spec`, or None if it can. It imports no optional package."""

    @abstractmethod
    def attend(
        self, spec: AttentionSpec, queries: Tensor, keys: Tensor, values: Tensor, batch: DeviceBatch
    ) -> Tensor:
        """Causal attention from the cache, which already has the batch's own keys and values.

        `queries` and the result are [tokens, query heads, head size] in the target's dtype.
        `keys` and `values` are [blocks, block size, KV heads, head size] in its cache dtype.
        """

    @abstractmethod
    def warm_up_query_lengths(self) -> Sequence[int]:
        """Batches with these `max_query_length`s compile all that it will ever need."""
