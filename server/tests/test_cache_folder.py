"""The folder that the weight cache and the prefix cache keep their files in."""

import errno
import fcntl
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from text_generation_server.utils import code_version
from text_generation_server.utils.cache_folder import CacheFolder


def put(folder, name, size, time_ns=None):
    with folder.create(name, size) as file:
        file.write(b"x" * size)
    if time_ns:
        folder.touch(name, time_ns)


def names(folder):
    return {path.stem for path in folder.path.iterdir()} - {".usage"}


def test_the_folder_and_its_files_are_private(tmp_path):
    tmp_path.chmod(0o777)
    put(CacheFolder(tmp_path, 100), "a", 10)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_a_shared_folder_and_another_users_are_refused_and_left_as_they_are(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    with pytest.raises(PermissionError, match="shared"):
        CacheFolder(tmp_path, 100)
    tmp_path.chmod(0o777)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="another user"):
        CacheFolder(tmp_path, 100)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o777


def test_a_link_a_pipe_and_a_file_that_others_can_write_are_not_opened(tmp_path):
    folder = CacheFolder(tmp_path, 100)
    put(folder, "open", 10)
    put(folder, "own", 10)
    (tmp_path / "open.cache").chmod(0o666)
    (tmp_path / "link.cache").symlink_to("own.cache")
    os.mkfifo(tmp_path / "pipe.cache", 0o600)
    for name in ("open", "link", "pipe"):
        with pytest.raises(OSError, match=name):
            folder.open(name)


def test_the_least_recently_used_files_make_room_and_foreign_ones_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("x" * 1000)
    folder = CacheFolder(tmp_path, 100)
    for name, time_ns in [("a", 3), ("b", 1), ("c", 2)]:
        put(folder, name, 30, time_ns * 10**9)
    put(folder, "d", 30)
    assert names(folder) == {"a", "c", "d", "notes"}
    with pytest.raises(OSError, match="more than the limit"):
        put(folder, "e", 101)
    assert names(folder) == {"a", "c", "d", "notes"}


def test_a_link_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="symbolic link"):
        CacheFolder(tmp_path / "link", 100)


def test_a_subfolder_is_never_evicted(tmp_path):
    (tmp_path / "sub.cache").mkdir()
    folder = CacheFolder(tmp_path, 100)
    for name in "ab":
        put(folder, name, 60)
    assert names(folder) == {"sub", "b"}


def test_nothing_is_evicted_if_locked_files_leave_no_room(tmp_path):
    folder = CacheFolder(tmp_path, 100)
    put(folder, "idle", 20)
    put(folder, "held", 60)
    with folder.open("held") as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        with pytest.raises(OSError, match="files in use"):
            put(folder, "new", 50)
        put(folder, "idle", 40)  # The file that it replaces does not count.
    assert names(folder) == {"idle", "held"}


def test_the_files_take_at_most_half_of_what_a_shrinking_disk_has(tmp_path, monkeypatch):
    def disk_usage(_):
        return SimpleNamespace(free=space - sum(path.stat().st_size for path in files()))

    def files():
        return tmp_path.glob("*.cache")

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    folder, space = CacheFolder(tmp_path, 1000), 200
    for time, name in enumerate("abcde", 1):
        put(folder, name, 30, time * 10**9)
    assert names(folder) == {"c", "d", "e"}
    space = 100
    with pytest.raises(OSError, match="full"), folder.create("f", 1):
        raise OSError(errno.ENOSPC, "full")
    put(folder, "f", 1)
    assert names(folder) == {"e", "f"}


def test_an_unfinished_file_counts_until_its_writer_has_failed_or_died(tmp_path):
    folder = CacheFolder(tmp_path, 100)
    (tmp_path / "killed.unfinished-cache").write_text("x" * 50)
    put(folder, "a", 40)
    with pytest.raises(ZeroDivisionError), folder.create("b", 40):
        put(CacheFolder(tmp_path, 100), "c", 40)
        assert (len(names(folder)), folder.contains("a"), folder.contains("b")) == (2, False, False)
        raise ZeroDivisionError
    assert names(folder) == {"c"}


def test_writers_that_share_a_folder_keep_to_the_limit_together(tmp_path):
    def write(writer):
        folder = CacheFolder(tmp_path, 1000)
        for index in range(50):
            put(folder, f"{writer}-{index}", 30)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert 800 <= sum(path.stat().st_size for path in tmp_path.glob("*.cache")) <= 1000


def test_the_code_version_follows_the_python_files_and_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(code_version, "_PACKAGE", tmp_path)
    versions = []
    for name, text in [("a.py", "1"), ("a.py", "2"), ("k.so", "1"), ("k.so", "2"), ("a.pyc", "1")]:
        (tmp_path / name).write_text(text)
        versions.append(code_version.code_version.__wrapped__())
    assert len(set(versions)) == 4
    assert versions[-1] == versions[-2]
