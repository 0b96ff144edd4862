"""Triton gets a cache that it can write to. A file in a folder's place stops even root."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from triton.runtime.cache import FileCacheManager

from cuda_steps import logged
from text_generation_server.backends.cuda.triton_cache import use_writable_cache


@pytest.fixture
def wanted(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "data" / "triton"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "data" / "triton"


def start():
    """The cache in which Triton then stores a kernel, and the log."""
    with logged() as lines:
        use_writable_cache()
    return Path(FileCacheManager("key").put(b"code", "kernel.cubin")).parents[1], "".join(lines)


def test_a_usable_folder_is_kept(wanted):
    assert start() == (wanted, "")


def test_a_user_who_cannot_write_to_it_gets_a_lasting_folder_beside_it(wanted):
    wanted.parent.mkdir()
    wanted.touch()
    cache, log = start()
    assert cache == wanted.with_name(f"triton-{os.getuid()}")
    assert f"{wanted} cannot be used" in log


@pytest.mark.parametrize("reason", ["Not a directory", "noexec"])
def test_an_unusable_volume_costs_only_a_warning(wanted, monkeypatch, reason):
    if reason == "noexec":
        monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    else:
        wanted.parent.touch()
    cache, log = start()
    assert not cache.is_relative_to(wanted.parent)
    assert reason in log and "set TRITON_CACHE_DIR" in log
