"""How much more main memory this process may use."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# By controller, which is "" in version 2 of cgroups: the files with a group's limit and its use,
# and its page cache's key in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """What the system has available, or what the limit of a cgroup leaves if that is less."""
    free = int(psutil.virtual_memory().available)
    for controller, (limit_file, usage_file, reclaimable_key) in _CGROUP_FILES.items():
        for name in _enclosing_groups(controller, membership):
            group = cgroup_root / controller / name
            try:
                limit, usage = (int((group / it).read_text()) for it in (limit_file, usage_file))
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # No such cgroup, or a limit of "max".
                continue
            free = min(free, limit - usage + int(stats.get(reclaimable_key, 0)))
    return max(free, 0)


def _enclosing_groups(controller: str, membership: Path) -> Iterator[Path]:
    """A container's limit is on the root that it sees; a systemd unit's is further down."""
    yield Path()
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (own, *own.parents[:-1])
