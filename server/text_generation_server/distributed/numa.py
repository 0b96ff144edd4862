"""Pins each CPU shard to its own cores. Linux's first-touch policy then keeps its memory local."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from text_generation_server import _kernels
from text_generation_server.distributed.info import DistributedInfo
from text_generation_server.distributed.partition import partition

Core = list[int]
"""The logical processors of one physical core."""

Node = list[Core]

SYSFS = Path("/sys/devices/system/cpu")
HAS_AFFINITY = hasattr(os, "sched_getaffinity")


class Share(NamedTuple):
    """A shard's part of the machine."""

    most_threads: int
    """How many threads can run at once, within the affinity mask and any CPU quota."""
    is_exclusive: bool
    """Whether no other shard runs there, so that a barrier may spin."""
    has_quota: bool
    """Whether a CPU quota allows less than the affinity mask does."""


def claim_cores(info: DistributedInfo, threads: int | None) -> Share:
    """Pins this process to its share of the cores, if there are enough for every shard."""
    count, processors = info.local_world_size, allowed_processors()
    usable = _kernels.usable_cores()  # Unlike the affinity mask, this heeds a CPU quota.
    has_quota = usable < len(processors)
    if count == 1:
        return Share(usable, True, has_quota)
    if HAS_AFFINITY and (threads or 1) * count <= usable:
        shares = divide(read_topology(processors), count)
        if min(map(len, shares)) >= (threads or 1):
            own = shares[info.local_rank]
            _confine(own)
            logger.info(f"Running on processors {','.join(map(str, sorted(own)))}")
            return Share(min(len(own), usable // count), True, has_quota)
    logger.info(f"{count} shards share {usable} cores, so they sleep while they wait for another")
    return Share(max(usable // count, 1), False, has_quota)


def allowed_processors() -> set[int]:
    return os.sched_getaffinity(0) if HAS_AFFINITY else set(range(_kernels.usable_cores()))


def divide(nodes: Sequence[Node], count: int) -> list[list[int]]:
    """Each shard's processors: whole NUMA nodes, or else a part of one, in whole cores."""
    if count <= len(nodes):
        parts = partition(len(nodes), count)
        return [[cpu for index in part for core in nodes[index] for cpu in core] for part in parts]
    shares = []
    for node, tenants in zip(nodes, partition(count, len(nodes)), strict=True):
        cores = node if len(node) >= len(tenants) else [[cpu] for core in node for cpu in core]
        for part in partition(len(cores), len(tenants)):
            shares.append([cpu for index in part for cpu in cores[index]])
    return shares


def read_topology(processors: set[int], sysfs: Path = SYSFS) -> list[Node]:
    """Groups the processors by NUMA node and core. Without sysfs, each is a core of one node."""
    nodes: defaultdict[str, defaultdict[str, Core]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(processors):
        folder, core = sysfs / f"cpu{cpu}", str(cpu)
        with suppress(OSError):
            core = (folder / "topology" / "thread_siblings_list").read_text()
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        nodes[node][core].append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def _confine(processors: list[int]) -> None:
    # Affinity is per thread, and libraries have already started threads of their own.
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), processors)
