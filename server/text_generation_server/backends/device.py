"""The interface of a backend whose device runs asynchronously, and which needs the GPU runner.

Work is queued, and runs in order. A method waits for it only if its docstring says so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from text_generation_server.backends.base import Backend, BatchOperation, HostRows, Operation
from text_generation_server.backends.specs import Batch, SamplingParams
from text_generation_server.weights import Weight


class Device(ABC):
    torch_device: torch.device
    is_simulated = False
    """True under Triton's interpreter, which is slow and has no device memory to measure."""

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """A copy on the device. The original may be changed or dropped at once."""

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queues copies to the host, and returns a function that waits for them.

        Any thread may call that function. It does not wait for work that was queued later.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all queued work, and raises what went wrong in it."""

    @abstractmethod
    def free_bytes(self) -> int:
        """What is left to allocate. Memory that torch keeps for reuse counts as taken."""

    @abstractmethod
    def release_unused(self) -> None:
        """Waits, then gives back the memory that torch keeps for reuse."""


def token_placeholder(slot: int) -> int:
    """A negative id that stands for the slot's latest token, which only the device knows."""
    return -1 - slot


class DeviceBackend(Backend):
    device: Device
    max_steps_in_flight = 2

    @abstractmethod
    def compile_steps(
        self, forward: BatchOperation, latest_tokens: Tensor, max_context: int
    ) -> BatchOperation:
        """Returns `forward` for batches that may hold placeholders. This may overwrite the cache.

        `latest_tokens` is int32 [slots] on the device. Each pass resolves its placeholders there.
        """

    def eager_steps(self, forward: BatchOperation, latest_tokens: Tensor) -> BatchOperation:
        """Like `compile_steps`, for a pass that no graph can hold. It leaves the cache alone."""
        raise NotImplementedError

    @abstractmethod
    def sample_on_device(
        self, logits: Tensor, params: Sequence[SamplingParams]
    ) -> tuple[Tensor, Tensor]:
        """Like `HostBackend.sample`, but the token ids and log-probabilities stay on the device."""

    def look_up(self, table: Weight) -> Operation:
        """From int32 ids on the device to their columns of `table`, as float32 rows."""
        raise NotImplementedError

    def inputs_of(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        """Within `compile_steps`: the token ids, positions and logits indices, on the device.

        The indices are None if they are every row, and row 0 if no logits are wanted.
        """
        raise NotImplementedError

    def drop_graphs(self, reason: str) -> None:
        """Makes `compile_steps` capture no CUDA graphs, and logs why."""
        raise NotImplementedError

    def from_host(self, rows: HostRows, batch: Batch) -> Tensor:
        return self.device.upload(super().from_host(rows, batch))

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def synchronize(self) -> None:
        self.device.synchronize()
