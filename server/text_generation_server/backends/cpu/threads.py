"""How many threads the kernels get, and whether each is pinned to a core."""

import fcntl
import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from loguru import logger

from text_generation_server._kernels import Engine
from text_generation_server.distributed.numa import HAS_AFFINITY, SYSFS, Core, Share, read_topology
from text_generation_server.utils.environment import is_set_to

PINNING_VARIABLE = "CPU_PINNING"

# With fewer cores, SMT siblings still add bandwidth, and a thread must be free to make way for the
# router.
_MANY_CORES = 4


def useful_threads(processors: set[int], sysfs: Path = SYSFS) -> int:
    """SMT siblings share one core's multipliers, and the idle ones can run the router."""
    cores = sum(map(len, read_topology(processors, sysfs)))
    return cores if cores >= _MANY_CORES else len(processors)


class Placement:
    """The threads of one shard. While this lives, no other server pins threads to its cores."""

    def __init__(
        self, threads: int | None, share: Share, processors: set[int], sysfs: Path = SYSFS
    ) -> None:
        nodes = read_topology(processors, sysfs)
        cores = [core for node in nodes for core in node]
        self.threads = threads or min(useful_threads(processors, sysfs), share.most_threads)

        obstacles = {
            f"{PINNING_VARIABLE} is off": is_set_to(PINNING_VARIABLE, "off"),
            "this system has no affinity masks": not HAS_AFFINITY,
            "the shards share their cores": not share.is_exclusive,
            "under a CPU quota, others use the same cores": share.has_quota,
            f"there are fewer than {_MANY_CORES} cores": len(cores) < _MANY_CORES,
            f"there is not one for each of the {len(cores)} cores": self.threads != len(cores),
            "the cores differ in speed": _is_hybrid(processors, sysfs),
        }
        obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
        obstacle = obstacle or self._lock(processors, sysfs)
        self.cores: list[Core] = [] if obstacle else cores
        """Each thread's logical processors, or nothing if the system places the threads."""
        if self.cores:
            logger.info(f"Pinning a thread to each core; {PINNING_VARIABLE}=off leaves them free")
        elif self.threads >= _MANY_CORES:
            logger.info(f"Not pinning the {self.threads} threads to cores: {obstacle}")
        if len(nodes) > 1 and self.threads > max(map(len, nodes)):
            logger.info(
                f"The threads span {len(nodes)} NUMA nodes; with a shard for each node "
                "(--num-shard), every thread reads only local memory"
            )

    def start_engine(self, instruction_set: str) -> Engine:
        if self.cores:
            return Engine.pinned(instruction_set, self.cores)
        return Engine(instruction_set, self.threads)

    def _lock(self, processors: set[int], sysfs: Path) -> str | None:
        """Takes an advisory lock on each processor's folder, or says why it cannot.

        Every user can open those, nothing needs cleaning up, and the locks end with the process.
        """
        with ExitStack() as locks:
            try:
                for processor in sorted(processors):
                    descriptor = os.open(sysfs / f"cpu{processor}", os.O_RDONLY)
                    locks.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return "another server has pinned its threads to some of them"
            except OSError as error:
                return f"cannot tell whether another server has: {error}"
            weakref.finalize(self, locks.pop_all().close)
        return None


def _is_hybrid(processors: set[int], sysfs: Path) -> bool:
    """Linux then moves work to the fast cores, which pinning would prevent."""
    capacities = set()
    for processor in processors:
        with suppress(OSError):
            capacities.add((sysfs / f"cpu{processor}" / "cpu_capacity").read_text())
    has_efficiency_cores = (sysfs.parent.parent / "cpu_atom").exists()  # Intel's.
    return len(capacities) > 1 or has_efficiency_cores
