from types import SimpleNamespace

import psutil
import pytest

from text_generation_server.backends import host_memory
from text_generation_server.backends.host_memory import free_bytes

# A limit of 9000 with 5000 in use, of which 500 are on tmpfs and 2300 are other page cache.
VERSION_2 = {
    "memory.max": 9000,
    "memory.current": 5000,
    "memory.stat": "anon 2200\nfile 2800\nshmem 500\nfile_mapped {mapped}\n"
    "inactive_file {inactive}\nactive_file {active}",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": 9000,
    "memory/memory.usage_in_bytes": 5000,
    "memory/memory.stat": "active_file 7\ntotal_cache 2800\ntotal_shmem 500\n"
    "total_mapped_file {mapped}\ntotal_inactive_file {inactive}\ntotal_active_file {active}",
}


@pytest.fixture(autouse=True)
def _cgroups_in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
@pytest.mark.parametrize(
    ("inactive", "active", "mapped", "free"),
    [(2300, 0, 0, 6300), (300, 2000, 0, 6300), (300, 2000, 400, 5900), (300, 2000, 2800, 4000)],
)
def test_page_cache_is_free_unless_mapped(tmp_path, files, inactive, active, mapped, free):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        text = f"{content}\n".format(inactive=inactive, active=active, mapped=mapped)
        (tmp_path / name).write_text(text)
    assert free_bytes() == free
    assert free_bytes(processes=2) == free // 2


@pytest.mark.parametrize("limited", ["system.slice", "system.slice/shardline.service"])
def test_a_limit_on_any_enclosing_group_counts(tmp_path, limited):
    (tmp_path / "system.slice/shardline.service").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("1:cpu:/\n0::/system.slice/shardline.service\n")
    for name, content in {"max": 9000, "current": 5000, "stat": "anon 1"}.items():
        (tmp_path / limited / f"memory.{name}").write_text(f"{content}\n")
    assert free_bytes() == 4000


def test_without_a_limit_the_system_decides(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert free_bytes() > 2**20


@pytest.mark.parametrize(("shared_gib", "free_gib"), [(0, 4), (1, 5)])
def test_mapped_weights_are_not_free(tmp_path, monkeypatch, shared_gib, free_gib):
    (tmp_path / "meminfo").write_text(f"Mapped: {6 << 20} kB\nShmem: {shared_gib << 20} kB\n")
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10 << 30))
    assert free_bytes() == free_gib << 30
