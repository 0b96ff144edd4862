"""Where this shard stands among the others, from the variables that torchrun would set."""

from __future__ import annotations

import os
from dataclasses import dataclass

from text_generation_server.errors import UserError


@dataclass(frozen=True)
class Place:
    rank: int = 0
    count: int = 1
    local_count: int = 1
    """The shards on each machine, whose ranks are consecutive."""
    master: tuple[str, int] | None = None
    """Where shards on several machines meet. None on one machine."""

    @classmethod
    def from_environment(cls) -> Place:
        rank = _number("RANK", 0, "the shard's number, counting from 0")
        count = _number("WORLD_SIZE", 1, "the number of shards")
        local_count = _number("LOCAL_WORLD_SIZE", count, "the number of shards on each machine")
        if rank >= count:
            raise UserError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {count}")
        if local_count == 0 or count % local_count:
            raise UserError(f"LOCAL_WORLD_SIZE is {local_count}, but must divide {count} shards")
        if local_count == count:
            return cls(rank, count, count)
        if not (host := os.environ.get("MASTER_ADDR")):
            raise UserError("Shards on several machines need MASTER_ADDR; set it to shard 0's")
        return cls(rank, count, local_count, (host, _number("MASTER_PORT", 29500, "a port")))

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_count

    def claim_gpu(self) -> None:
        """Makes this shard's GPU the first visible one. It must precede any use of CUDA.

        `torch.cuda.set_device` would hold for one thread only. The other GPUs stay visible, for
        NCCL to reach them directly.
        """
        if self.local_rank:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = list(map(str, range(self.local_count))) if listed is None else listed.split(",")
            own = gpus[self.local_rank :]
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own and own + gpus[: self.local_rank])


def _number(variable: str, default: int, meaning: str) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise UserError(f"{variable} is {text!r}; set it to {meaning}")
    return int(text)
