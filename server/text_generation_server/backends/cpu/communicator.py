"""The shared memory through which the CPU shards of one machine all-reduce and all-gather.

A decode step has dozens of collectives of a few kilobytes. Through Gloo each one leaves the
recording and crosses several threads and a socket; through this memory it is one native operation.
"""

from __future__ import annotations

import os
from contextlib import ExitStack

from loguru import logger

from text_generation_server import _kernels
from text_generation_server.distributed.group import Group


def open_communicator(group: Group, spins: bool) -> _kernels.ShmCommunicator | None:
    """Returns None for a single shard, and in every shard if any of them cannot share memory."""
    if group.size == 1 or group.info.local_world_size < group.size:
        return None
    communicator, problem, path = None, None, None
    with ExitStack() as cleanup:
        # A memfd needs no room in /dev/shm, and no crash can leave it behind.
        if group.rank == 0 and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("shardline-communicator")
            cleanup.callback(os.close, descriptor)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        if (path := group.all_gather_object(path)[0]) is None:
            problem = "this system has no memfd_create"
        else:
            try:
                communicator = _kernels.ShmCommunicator(
                    path, group.rank, group.size, spins, group.timeout
                )
            except OSError as error:
                problem = f"shard {group.rank} cannot map {path}: {error}"
        problems = [found for found in group.all_gather_object(problem) if found]
    if problems:
        logger.warning(f"Reducing through Gloo, which is slower than shared memory: {problems[0]}")
        return None
    return communicator
