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

_SYSFS = Path("/sys/devices/system/cpu")


class Share(NamedTuple):
    threads: int | None
    is_exclusive: bool
    """Whether no other shard runs there, so that a barrier may spin."""


def claim_cores(info: DistributedInfo, threads: int | None) -> Share:
    """Pins this process to its share of the cores, if there are enough for every shard."""
    count = info.local_world_size
    if count == 1:
        return Share(threads, is_exclusive=True)
    usable = _kernels.usable_cores()  # Unlike the affinity mask, this heeds a CPU quota.
    if hasattr(os, "sched_getaffinity") and (threads or 1) * count <= usable:
        shares = divide(read_topology(os.sched_getaffinity(0)), count)
        if min(map(len, shares)) >= (threads or 1):
            own = shares[info.local_rank]
            _confine(own)
            logger.info(f"Running on processors {','.join(map(str, sorted(own)))}")
            return Share(threads or min(len(own), usable // count), is_exclusive=True)
    logger.info(f"{count} shards share {usable} cores, so they sleep while they wait for another")
    return Share(threads or max(usable // count, 1), is_exclusive=False)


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


def read_topology(processors: set[int], sysfs: Path = _SYSFS) -> list[Node]:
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
