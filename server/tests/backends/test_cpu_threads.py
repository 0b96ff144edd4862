"""How many threads a shard gets and when they are pinned, on machines made up as sysfs trees."""

import os

import pytest

from logged import logged_from
from text_generation_server import _kernels
from text_generation_server.backends.cpu.threads import Placement
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.numa import Share, claim_cores
from text_generation_server.utils.errors import UserError

ALL = set(range(16))
ALONE = Share(most_threads=16, is_exclusive=True, has_quota=False)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    """Two nodes of four cores, each core with processors n and n + 8."""
    monkeypatch.delenv("CPU_PINNING", raising=False)
    root = tmp_path / "system" / "cpu"
    for cpu in ALL:
        (root / f"cpu{cpu}" / f"node{cpu % 2}").mkdir(parents=True)
        (topology := root / f"cpu{cpu}" / "topology").mkdir()
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
        (root / f"cpu{cpu}" / "cpu_capacity").write_text("1024\n")
    return root


def refusal(sysfs, threads=None, share=ALONE):
    with logged_from("INFO") as lines:
        assert Placement(threads, share, ALL, sysfs).cores == []
    return lines[0]


def test_each_physical_core_gets_one_thread_and_neighbours_share_a_node(sysfs):
    with logged_from("INFO") as lines:
        placement = Placement(None, ALONE, ALL, sysfs)
    assert placement.threads == 8
    assert placement.cores == [[core, core + 8] for core in (0, 2, 4, 6, 1, 3, 5, 7)]
    assert "CPU_PINNING=off" in lines[0]
    assert "2 NUMA nodes" in lines[1]


def test_a_small_machine_uses_its_siblings_and_pins_nothing(sysfs):
    placement = Placement(None, ALONE._replace(most_threads=2), {0, 8}, sysfs)
    assert (placement.threads, placement.cores) == (2, [])


@pytest.mark.parametrize(
    ("threads", "share", "reason"),
    [
        (4, ALONE, "4 threads to cores: there is not one for each of the 8 cores"),
        (16, ALONE, "16 threads to cores: there is not one for each"),
        (None, Share(6, True, has_quota=True), "6 threads to cores: under a CPU quota"),
        (None, Share(12, True, has_quota=True), "8 threads to cores: under a CPU quota"),
        (8, ALONE._replace(is_exclusive=False), "the shards share their cores"),
    ],
)
def test_threads_are_not_pinned_to_cores_that_others_may_use(sysfs, threads, share, reason):
    assert reason in refusal(sysfs, threads, share)


def test_a_quota_is_noticed_when_it_allows_less_than_the_mask(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: ALL)
    for usable, has_quota in [(16, False), (6, True)]:
        monkeypatch.setattr(_kernels, "usable_cores", lambda usable=usable: usable)
        assert claim_cores(DistributedInfo(), None) == Share(usable, True, has_quota)


def test_two_servers_never_pin_to_the_same_core(sysfs):
    even, odd = ({cpu for cpu in ALL if cpu % 2 == node} for node in (0, 1))
    first = Placement(None, ALONE, odd, sysfs)
    assert "another server" in refusal(sysfs)
    assert len(Placement(None, ALONE, even, sysfs).cores) == 4
    del first
    assert len(Placement(None, ALONE, ALL, sysfs).cores) == 8


def test_cores_of_different_speeds_are_left_to_the_system(sysfs):
    (efficiency_cores := sysfs.parent.parent / "cpu_atom").mkdir()
    assert "differ in speed" in refusal(sysfs)
    efficiency_cores.rmdir()
    (sysfs / "cpu3" / "cpu_capacity").write_text("446\n")
    assert "differ in speed" in refusal(sysfs)


def test_pinning_can_be_turned_off(sysfs, monkeypatch):
    monkeypatch.setenv("CPU_PINNING", "off")
    assert "CPU_PINNING is off" in refusal(sysfs)
    monkeypatch.setenv("CPU_PINNING", "no")
    with pytest.raises(UserError, match="CPU_PINNING is 'no'; set it to auto or off"):
        Placement(None, ALONE, ALL, sysfs)
