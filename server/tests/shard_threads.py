"""Shards as threads of the test's process, which start much sooner than processes."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

from torch.distributed import HashStore

from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.group import Group


def run_shards(count, work, timeout=timedelta(seconds=60)):
    """The results of `work(group)` by rank. As if on separate machines, they talk through Gloo."""
    store = HashStore()

    def run(rank):
        return work(Group(DistributedInfo(rank, count, local_world_size=1), store, timeout))

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))
