import pytest

from text_generation_server.backends.host_memory import free_bytes


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 9000, "memory.current": 5000, "memory.stat": "anon 1\ninactive_file 300"},
        {
            "memory/memory.limit_in_bytes": 9000,
            "memory/memory.usage_in_bytes": 5000,
            "memory/memory.stat": "total_inactive_file 300",
        },
    ],
)
def test_a_container_limit_counts_and_its_idle_page_cache_does_not(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    assert free_bytes(tmp_path) == 4300


@pytest.mark.parametrize("limited", ["system.slice", "system.slice/shardline.service"])
def test_a_limit_on_any_enclosing_group_counts(tmp_path, limited):
    (tmp_path / "system.slice/shardline.service").mkdir(parents=True)
    (membership := tmp_path / "cgroup").write_text("1:cpu:/\n0::/system.slice/shardline.service\n")
    for name, content in {"max": 9000, "current": 5000, "stat": "anon 1"}.items():
        (tmp_path / limited / f"memory.{name}").write_text(f"{content}\n")
    assert free_bytes(tmp_path, membership) == 4000


def test_without_a_limit_the_system_decides(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert free_bytes(tmp_path) > 2**20
