"""How much more main memory this process may use."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from text_generation_server.backends import process_limits

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMINFO = Path("/proc/meminfo")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller, which is "" in version 2 of cgroups: the files with a group's limit and its use.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
# Likewise, the keys in memory.stat of the inactive, the active and the mapped page cache. The first
# two leave out tmpfs and shared memory, which cannot be dropped, though `file` and `cache` do not.
_PAGE_CACHE_KEYS = {
    "": ("inactive_file", "active_file", "file_mapped"),
    "memory": ("total_inactive_file", "total_active_file", "total_mapped_file"),
}


def free_bytes(processes: int = 1) -> int:
    """The least that the system, a cgroup and this process's own limits leave.

    The first two are divided among `processes`, which each have limits of their own.
    """
    system = int(psutil.virtual_memory().available) - _mapped_file_bytes()
    free = min([system, *_free_in_cgroups()]) // processes
    if limit := process_limits.tightest():
        free = min(free, limit.left - process_limits.RESERVE_BYTES)
    return max(free, 0)


def _mapped_file_bytes() -> int:
    """Linux counts these pages as available, but they hold the weights of every replica."""
    try:
        lines = map(str.split, _MEMINFO.read_text().splitlines())
    except OSError:
        return 0
    kib = {name: int(value) for name, value, *_ in lines}
    # Shared memory is not counted as available. Not all of it is mapped, so taking it all off
    # can leave less than this process's own pages.
    others = (kib.get("Mapped:", 0) - kib.get("Shmem:", 0)) << 10
    return max(others, int(psutil.Process().memory_info().shared))


def _free_in_cgroups() -> Iterator[int]:
    for controller, files in _CGROUP_FILES.items():
        for name in _enclosing_groups(controller):
            group = _CGROUP_ROOT / controller / name
            try:
                limit, usage = (int((group / file).read_text()) for file in files)
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # No such cgroup, or a limit of "max".
                continue
            inactive, active, mapped = (int(stats.get(k, 0)) for k in _PAGE_CACHE_KEYS[controller])
            # A second read makes a checkpoint's pages active, but the kernel drops those too.
            # Mapped pages, such as the libraries', are in use and would only be read back.
            yield limit - usage + max(inactive + active - mapped, 0)


def _enclosing_groups(controller: str) -> Iterator[Path]:
    """A container's limit is on the root that it sees; a systemd unit's is further down."""
    yield Path()
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (own, *own.parents[:-1])
