"""The interface of a backend whose device runs asynchronously, and which needs the GPU runner.

Work is queued, and runs in order. A method waits for it only if its docstring says so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from text_generation_server.backends.base import Backend, BatchOperation, Logits
from text_generation_server.backends.specs import SamplingParams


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
        """Like `compile`, but batches may hold placeholders. Compiling may overwrite the KV cache.

        `latest_tokens` is int32 [slots] on the device. Each pass resolves its placeholders there.
        """

    @abstractmethod
    def sample_on_device(
        self, logits: Tensor, params: Sequence[SamplingParams]
    ) -> tuple[Tensor, Tensor]:
        """Like `sample`, but the token ids and log-probabilities stay on the device."""

    def sample(self, logits: Logits, params: Sequence[SamplingParams]) -> list[tuple[int, float]]:
        on_host = torch.from_numpy(logits)
        token_ids, logprobs = self.sample_on_device(rows := self.device.upload(on_host), params)
        on_host.copy_(rows)
        return list(zip(token_ids.tolist(), logprobs.tolist(), strict=True))

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def synchronize(self) -> None:
        self.device.synchronize()
