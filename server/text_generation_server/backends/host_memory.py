"""How much more main memory this process may use."""

from pathlib import Path

import psutil

# A cgroup's limit and use, in version 2 and in version 1, with its page cache's key in memory.stat.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """What the system has available, or what a container's limit leaves if that is less."""
    free = int(psutil.virtual_memory().available)
    for folder, limit_file, usage_file, reclaimable_key in _CGROUP_FILES:
        group = cgroup_root / folder
        try:
            limit, usage = (int((group / name).read_text()) for name in (limit_file, usage_file))
            stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # No such cgroup, or a limit of "max".
            continue
        free = min(free, limit - usage + int(stats.get(reclaimable_key, 0)))
    return max(free, 0)
