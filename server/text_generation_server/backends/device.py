"""What a backend adds when it computes on a device that runs behind the host.

Work is queued, and runs in order. Nothing here waits for it unless it says so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_server.backends.base import Backend, BatchOperation, Logits
from text_generation_server.backends.specs import SamplingParams


class Device(ABC):
    place: torch.device
    is_simulated = False
    """A simulation is slow, and has no memory of its own to measure."""

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """A copy on the device. The original may be changed or dropped at once."""

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queues copies to the host.

        The result, which any thread may call, waits for them and for nothing queued later.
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

    def upload_indices(self, indices: Sequence[int]) -> Tensor:
        return self.upload(torch.tensor(indices, dtype=torch.int64))


def latest_token(slot: int) -> int:
    """Stands in a batch for the token that `slot` sampled last, which only the device knows."""
    return -1 - slot


class Feed(NamedTuple):
    """What steps read beside their batch."""

    latest_tokens: Tensor
    """int32 [slots], on the device: what each `latest_token` stands for when a pass runs."""
    max_context: int


class DeviceBackend(Backend):
    device: Device
    max_steps_in_flight = 2

    @abstractmethod
    def compile_fed(self, forward: BatchOperation, feed: Feed) -> BatchOperation:
        """Like `compile`, for batches that may hold `latest_token`s. It overwrites the KV cache."""

    @abstractmethod
    def queue_sample(
        self, logits: Tensor, draws: Sequence[SamplingParams]
    ) -> tuple[Tensor, Tensor]:
        """Like `sample`, but the token ids and log-probabilities stay on the device."""

    def sample(self, logits: Logits, params: Sequence[SamplingParams]) -> list[tuple[int, float]]:
        on_host = torch.from_numpy(logits)
        token_ids, logprobs = self.queue_sample(rows := self.device.upload(on_host), params)
        on_host.copy_(rows)
        return list(zip(token_ids.tolist(), logprobs.tolist(), strict=True))

    def free_bytes(self) -> int:
        return self.device.free_bytes()
