"""What all kernels of the CUDA backend have in common."""

from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from text_generation_server.weights import DenseWeight, Weight

Case = TypeVar("Case")
OptionalTensor = TypeVar("OptionalTensor", bound=Tensor | None)


@dataclass(frozen=True, eq=False)
class Target:
    """Where and in what types kernels run. Under Triton's interpreter the device is the CPU."""

    device: torch.device
    dtype: torch.dtype
    """The type of the inputs of GEMMs and of attention. The residual stream is float32."""
    cache_dtype: torch.dtype
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int = 0
    """The bytes that the programs on one multiprocessor share. Only compiled kernels need them."""
    embedding_tables: WeakKeyDictionary[Weight, object] = field(
        default_factory=WeakKeyDictionary, init=False
    )
    """The device's copy of each quantized table, which a tied head uses too."""
    _uploaded: WeakKeyDictionary[DenseWeight, Tensor] = field(
        default_factory=WeakKeyDictionary, init=False
    )

    def dense(self, matrix: DenseWeight) -> Tensor:
        """The matrix on the device, in `dtype`. A tied embedding table is uploaded only once."""
        if matrix not in self._uploaded:
            self._uploaded[matrix] = matrix.weight.to(self.dtype).to(self.device)
        return self._uploaded[matrix]

    def floats(self, tensor: OptionalTensor) -> OptionalTensor:
        """The tensor on the device, as contiguous float32. None stays None."""
        if tensor is None:
            return tensor
        return cast(OptionalTensor, tensor.to(self.device, torch.float32).contiguous())


class Kernel(Generic[Case]):
    """One implementation of an operation. A `Case` is what it may decline, such as a weight.

    After its self-check, a kernel compiles nothing more, whatever the number of tokens.
    """

    name: ClassVar[str]
    capturable: ClassVar[bool] = True
    """False if it reads a tensor's values on the host, which a CUDA graph cannot capture."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def refusal(self, case: Case, /) -> str | None:
        """Why the kernel cannot run `case`, or None if it can. This imports no optional package."""
        return None
