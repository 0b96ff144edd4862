"""This shard's rank and the world size, from the variables that torchrun would set."""

from __future__ import annotations

import os
from dataclasses import dataclass

from text_generation_server.utils.errors import UserError


@dataclass(frozen=True)
class DistributedInfo:
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    """The shards on each machine, whose ranks are consecutive."""
    master: tuple[str, int] | None = None
    """The rendezvous address of shards on several machines. It is None on one machine."""

    @classmethod
    def from_environment(cls) -> DistributedInfo:
        rank = _number("RANK", 0, "the shard's number, counting from 0")
        world_size = _number("WORLD_SIZE", 1, "the number of shards")
        local_world_size = _number(
            "LOCAL_WORLD_SIZE", world_size, "the number of shards on each machine"
        )
        if rank >= world_size:
            raise UserError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {world_size}")
        if local_world_size == 0 or world_size % local_world_size:
            raise UserError(
                f"LOCAL_WORLD_SIZE is {local_world_size}, but must divide {world_size} shards"
            )
        if local_world_size == world_size:
            return cls(rank, world_size, world_size)
        if not (host := os.environ.get("MASTER_ADDR")):
            raise UserError("Shards on several machines need MASTER_ADDR; set it to shard 0's")
        return cls(
            rank, world_size, local_world_size, (host, _number("MASTER_PORT", 29500, "a port"))
        )

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_world_size

    def claim_gpu(self) -> None:
        """Makes this shard's GPU the first visible one. It must precede any use of CUDA.

        `torch.cuda.set_device` would hold for one thread only. The other GPUs stay visible, for
        NCCL to reach them directly.
        """
        if self.local_rank:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = (
                list(map(str, range(self.local_world_size)))
                if listed is None
                else listed.split(",")
            )
            own = gpus[self.local_rank :]
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own and own + gpus[: self.local_rank])


def _number(variable: str, default: int, meaning: str) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise UserError(f"{variable} is {text!r}; set it to {meaning}")
    return int(text)
