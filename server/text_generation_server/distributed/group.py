"""The shards of one model, and the collectives among them on `torch.distributed`.

Every shard must make the same calls in the same order. A collective that times out raises.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from text_generation_server.distributed.info import DistributedInfo
from text_generation_server.utils.errors import UserError

STEP_TIMEOUT = timedelta(seconds=60)
"""How long a shard waits for the others within a step, where all do the same work."""

START_TIMEOUT = timedelta(minutes=10)
"""The wait at start-up, when one shard may be compiling kernels that another has cached."""

_MESSAGE_BYTES = 1024


class Group:
    """A process group. Without arguments, it has a single rank."""

    def __init__(
        self,
        info: DistributedInfo | None = None,
        store: "distributed.Store | None" = None,
        timeout: timedelta = STEP_TIMEOUT,
    ) -> None:
        self.info = info or DistributedInfo()
        self.rank, self.size = self.info.rank, self.info.world_size
        self.timeout = timeout
        self._store, self._is_dummy_run = store, False
        if store is not None:
            own = distributed.PrefixStore("gloo", store)
            self._gloo: Any = distributed.ProcessGroupGloo(own, self.rank, self.size, timeout)

    def connect_gpus(self, device: torch.device) -> None:
        """Starts NCCL, which then carries every tensor that is on a GPU."""
        if self._store is not None:
            distributed.init_process_group(
                "nccl",
                store=distributed.PrefixStore("nccl", self._store),
                rank=self.rank,
                world_size=self.size,
                timeout=self.timeout,
                device_id=device,
            )
            # NCCL connects and allocates on first use, which must precede measuring and capturing.
            probe = torch.zeros(64, 2**14, device=device)
            for rows in (probe[:1], probe, probe.bfloat16()):
                self.all_reduce(rows)
                self.broadcast(rows)
                self._parts(rows)
            torch.cuda.synchronize(device)

    def all_reduce(self, x: Tensor) -> None:
        """Replaces `x` with the sum of every shard's. On CPUs they are added in rank order."""
        if self._is_dummy_run:
            return
        if x.is_cuda:
            distributed.all_reduce(x)
            return
        # Gloo's own order of summation depends on an element's index, and so on the batch.
        first, *others = self._parts(x)
        x.copy_(first)
        for part in others:
            x += part

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Concatenates every shard's columns, which are sent padded to the widest."""
        padding = max(widths) - x.shape[1]
        parts = self._parts(functional.pad(x, (0, padding)) if padding else x)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def broadcast(self, x: Tensor) -> None:
        """Replaces `x` with shard 0's."""
        if self.size == 1 or self._is_dummy_run:
            return
        if x.is_cuda:
            distributed.broadcast(x, 0)
        else:
            x.copy_(self._parts(x)[0])

    def all_gather_object(self, value: Any) -> list[Any]:
        """Gathers a small JSON value from every shard. Use it at start-up, not in steps."""
        if self.size == 1 or self._is_dummy_run:
            return [value] * self.size
        message = torch.tensor(list(json.dumps(value).encode().ljust(_MESSAGE_BYTES))).byte()
        return [json.loads(bytes(part.tolist())) for part in self._parts(message, START_TIMEOUT)]

    def require_same(self, setting: str, value: Any, remedy: str) -> None:
        first, *others = self.all_gather_object(value)
        for rank, other in enumerate(others, start=1):
            if other != first:
                raise UserError(
                    f"The shards differ in {setting}: {first} in shard 0, but {other} in shard "
                    f"{rank}; {remedy}"
                )

    @contextmanager
    def dummy_run(self) -> Iterator[None]:
        """Makes collectives local no-ops, so that a shard may run a pass that the others do not."""
        self._is_dummy_run = True
        try:
            yield
        finally:
            self._is_dummy_run = False

    def _parts(self, x: Tensor, timeout: timedelta | None = None) -> Tensor:
        """All-gathers `x` into a tensor of shape [shards, *x.shape]."""
        x = x.contiguous()
        parts = x.new_empty((self.size, *x.shape))
        if self._is_dummy_run or not x.numel():
            parts.copy_(x)
        elif x.is_cuda:
            distributed.all_gather_into_tensor(parts, x)
        else:
            options = distributed.distributed_c10d.AllgatherOptions()
            options.timeout = timeout or self.timeout
            self._gloo.allgather([list(parts)], [x], options).wait()
        return parts


ALONE = Group()
