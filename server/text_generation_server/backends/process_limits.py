"""`ulimit -v` and `ulimit -d`, which count all mapped memory, even if it is never written."""

import ctypes
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from text_generation_server.utils.errors import UserError

RESERVE_BYTES = 256 << 20
"""Kept out of the KV cache, for activations, requests and threads that start later."""

# Each limit, with its name for the operator and the field of `memory_info` that counts against it.
_LIMITS = {
    resource.RLIMIT_AS: ("`ulimit -v` (RLIMIT_AS)", "vms"),
    resource.RLIMIT_DATA: ("`ulimit -d` (RLIMIT_DATA)", "data"),
}
# How torch, the loader of libraries and Python report a refused mapping, short of `MemoryError`.
_REFUSED = re.compile(
    r"(cannot|can't) allocate memory|bad_alloc|failed to map segment|can't start new thread", re.I
)
_M_ARENA_MAX = -8  # From glibc's malloc.h.


class Limit(NamedTuple):
    name: str
    allowed: int
    used: int

    @property
    def left(self) -> int:
        return max(self.allowed - self.used, 0)

    def __str__(self) -> str:
        return f"{self.name} allows {self.allowed >> 20} MB, and {self.used >> 20} MB are in use"

    def error(self, problem: str) -> UserError:
        return UserError(f"{problem}: {self}; raise the limit, or serve a smaller checkpoint")


def tightest() -> Limit | None:
    """The limit that leaves this process the least, or None if neither is set."""
    usage = psutil.Process().memory_info()
    limits = [
        Limit(name, allowed, getattr(usage, field, 0))
        for kind, (name, field) in _LIMITS.items()
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(limits, key=lambda limit: limit.left, default=None)


def share_malloc_arenas() -> None:
    """glibc maps 64 MB for each thread that allocates, which would use up any reserve."""
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if is_limited and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def require_room(size: int, purpose: str) -> None:
    """Refuses unless `size` more bytes can be mapped."""
    if (limit := tightest()) and limit.left < size:
        raise limit.error(f"Another {size >> 20} MB are needed for {purpose}")


@contextmanager
def explained() -> Iterator[None]:
    """Names the limit when an allocation fails under one, as the machine may have memory free."""
    try:
        yield
    except Exception as error:
        if _is_refused_allocation(error) and (limit := tightest()):
            cause = str(error) or type(error).__name__
            raise limit.error(f"The shard ran out of memory ({cause})") from error
        raise


def _is_refused_allocation(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_own = isinstance(error, MemoryError) or _REFUSED.search(str(error)) is not None
    return is_own or _is_refused_allocation(error.__cause__)
