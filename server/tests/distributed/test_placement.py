"""Which rank, GPU and cores a shard takes."""

import os
from datetime import timedelta
from threading import Event

import pytest
import torch

from shard_threads import run_shards
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.numa import divide, read_topology
from text_generation_server.utils.errors import UserError


@pytest.fixture
def two_sockets(tmp_path):
    """Two nodes of four cores, each core with processors n and n + 8, as Linux numbers them."""
    for cpu in range(16):
        (tmp_path / f"cpu{cpu}" / f"node{cpu % 8 // 4}").mkdir(parents=True)
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir()
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    return read_topology(set(range(16)), tmp_path)


def test_shards_get_whole_numa_nodes_or_whole_cores_of_one(two_sockets):
    first, second = [0, 8, 1, 9, 2, 10, 3, 11], [4, 12, 5, 13, 6, 14, 7, 15]
    assert divide(two_sockets, 2) == [first, second]
    assert divide(two_sockets, 3) == [first, second[:4], second[4:]]
    assert divide(two_sockets, 16) == [[cpu] for cpu in first + second]


def test_without_a_topology_processors_are_partitioned_in_order(tmp_path):
    assert divide(read_topology({2, 3, 6, 7}, tmp_path), 2) == [[2, 3], [6, 7]]


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, "1,2,0"), ("4,5,6,7", "5,6,7,4"), ("GPU-a", ""), ("", "")]
)
def test_a_shard_sees_its_own_gpu_first_and_never_another_s(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    DistributedInfo(rank=4, world_size=6, local_world_size=3).claim_gpu()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "2"}, "must divide 3"),
        ({"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": ""}, "need MASTER_ADDR"),
    ],
)
def test_a_place_that_makes_no_sense_names_its_variable(monkeypatch, variables, named):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=named):
        DistributedInfo.from_environment()


def test_a_shard_does_not_wait_forever_for_one_that_hangs():
    gave_up = Event()

    def work(group):
        if group.rank == 1:
            return gave_up.wait(60)
        group.timeout = timedelta(milliseconds=200)
        with pytest.raises(RuntimeError, match="Timed out"):
            group.all_reduce(torch.ones(1, 4))
        return gave_up.set()

    assert run_shards(2, work)[1]
