"""The shard's side of the prefix cache on disk: its keys, its files, and how they can fail."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from logged import logged_warnings
from passes import load
from random_models import save_random_model
from steps import TIMEOUT, limits, step
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.backends.options import DiskCacheOptions
from text_generation_server.backends.reference import ReferenceBackend
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.group import Group
from text_generation_server.pb.shard_pb2 import ResumePoint, TransferRequest
from text_generation_server.runner import create_runner
from text_generation_server.runner.slots import Slots
from text_generation_server.service.disk_cache import (
    StreamReplacedError,
    create_disk_cache,
    keys,
    open_folder,
)
from text_generation_server.service.disk_cache.store import PrefixStore
from text_generation_server.utils.cache_folder import CacheFolder
from text_generation_server.utils.errors import UserError

BLOCK, POINT, STREAM = CpuBackend.block_size, 4, 7
PROMPT = [(position * position + 3) % 101 for position in range(POINT * BLOCK + 5)]
OTHER_PROMPT = [1, *PROMPT[1:]]
FINGERPRINTS = {"config": "c", "weights": "w", "tokenizer": "t"}
CHANGES = {"gemma3": {"sliding_window": 40}, "mistral-window": {"sliding_window": 40}}
SAVED, LOADED = [0, 1, 2, 3, 4], [9, 8, 5, 6, 7]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def directory_of(case):
        directory = tmp_path_factory.mktemp(case)
        save_random_model(directory, case, max_position_embeddings=256, **CHANGES.get(case, {}))
        return directory

    @cache
    def model_of(case="llama", **options):
        return load(directory_of(case), CpuBackend(threads=1, **options))

    return model_of


class Shard:
    """A runner with empty caches, and the router's part in its steps and transfers."""

    def __init__(self, model, path, max_bytes=2**30, fingerprints=FINGERPRINTS, length=256):
        sizes = {"max_step_tokens": 256, "num_token_ids": 101, "max_total_tokens": length}
        warmup = limits(**sizes, prefix_caching=True, allows_window_pool=True)
        self.runner = create_runner(model, warmup)
        self.disk = create_disk_cache(CacheFolder(path, max_bytes), model, fingerprints)
        self.disk.attach(self.runner, warmup)
        self.disk.begin_stream(STREAM)

    def compute(self, table, point=0, prompt=PROMPT):
        """All that is reported of the first token. The last block's number is the checkpoint's."""
        row = (0, point * BLOCK, len(prompt) - point * BLOCK)
        request = step(row, admit=[{"token_ids": prompt, "top_n_tokens": 5}], blocks={0: table})
        if self.runner.sizes.num_window_blocks:
            request.new_window_block_counts.append(len(table))
            request.new_window_blocks.extend(table)
        if self.runner.is_recurrent:
            checkpoints = request.restores if point else request.saves
            checkpoints.add(position=POINT * BLOCK, state=table[-1])
        return self.runner.step(Slots(), request)

    def transfer(self, kind, table=(), prompt=PROMPT, **fields):
        request = TransferRequest(kind=kind, stream_id=STREAM, blocks=table[:POINT], **fields)
        request.token_ids.extend(prompt[: POINT * BLOCK])
        if table and self.runner.sizes.num_window_blocks:
            request.resume_point.MergeFrom(ResumePoint(point=POINT, window_blocks=table[2:POINT]))
        if table and self.runner.is_recurrent:
            request.resume_point.MergeFrom(ResumePoint(point=POINT, state=table[-1]))
        return self.disk.transfer(request)

    def save(self, prompt=PROMPT):
        self.compute(SAVED, prompt=prompt)
        return self.transfer("SAVE", SAVED, prompt)

    def find(self, prompt=PROMPT, **fields):
        return self.transfer("FIND", prompt=prompt, **fields).num_blocks


def files_of(path, kind="block"):
    """In the order of the prefix, which is from the newest to the oldest."""
    return sorted(path.glob(f"*.{kind}.cache"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("case", "options", "counts"),
    [
        ("llama", {}, [4, 0, 0]),
        ("llama", {"kv_cache_dtype": "int4"}, [4, 0, 0]),
        ("deepseek-v3", {}, [4, 0, 0]),
        ("gemma3", {}, [4, 2, 0]),
        ("mistral-window", {}, [0, 2, 0]),
        ("qwen35", {}, [4, 0, 1]),
    ],
)
def test_a_loaded_prefix_gives_the_bits_of_a_cold_run(models, tmp_path, case, options, counts):
    first, second = (Shard(models(case, **options), tmp_path) for _ in range(2))
    cold = first.compute(SAVED)
    saved = first.transfer("SAVE", SAVED)
    assert [len(files_of(tmp_path, kind)) for kind in ("block", "window", "state")] == counts
    assert saved.bytes == sum(file.stat().st_size for file in tmp_path.glob("*.cache"))
    assert (saved.num_blocks, saved.resume_points) == (POINT, [POINT] * any(counts[1:]))
    assert second.transfer("FIND").resume_points == saved.resume_points
    assert second.compute(LOADED, POINT) != cold

    assert second.transfer("LOAD", LOADED) == saved
    assert second.compute(LOADED, POINT) == cold
    assert second.transfer("SAVE", LOADED).bytes == 0


def test_whatever_decides_the_bits_is_in_the_key(models, tmp_path, monkeypatch):
    model = models()
    Shard(model, tmp_path).save()
    same = Shard(model, tmp_path, fingerprints=FINGERPRINTS | {"tokenizer": "other"})
    assert same.find() == POINT
    assert same.find(OTHER_PROMPT) == same.find(adapter=1) == 0
    assert same.find([*PROMPT[: 3 * BLOCK - 1], 0, *PROMPT[3 * BLOCK :]]) == 2

    assert Shard(model, tmp_path, length=200).find() == 0
    for part in ("config", "weights", "adapter sql"):
        assert Shard(model, tmp_path, fingerprints=FINGERPRINTS | {part: "other"}).find() == 0
    for options in ({"dtype": "bfloat16"}, {"kv_cache_dtype": "int8"}):
        assert Shard(models(**options), tmp_path).find() == 0
    second_rank = Group(DistributedInfo(rank=1))
    for changed in [
        (model.backend, "instruction_set", "other"),
        (model.backend, "group", second_rank),
        (model.backend.group, "all_gather_object", lambda own: [own, "another shard's"]),
        (model, "__class__", type("OtherModel", (type(model),), {})),
        (keys, "code_version", lambda: "other"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*changed)
            assert Shard(model, tmp_path).find() == 0, changed


def flip_a_bit(file, _):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGES = {
    "flipped": flip_a_bit,
    "truncated": lambda file, _: os.truncate(file, file.stat().st_size - 1),
    "extended": lambda file, _: os.truncate(file, file.stat().st_size + 1),
    "zeroed": lambda file, _: file.write_bytes(bytes(file.stat().st_size)),
    "swapped": lambda file, other: file.write_bytes(other.read_bytes()),
    "writable by others": lambda file, _: file.chmod(0o666),
    "vanished": lambda file, _: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_file_is_a_miss_and_is_written_again(models, tmp_path, damage):
    shard = Shard(models(), tmp_path)
    saved, cold = shard.save(), shard.compute(SAVED)
    first, second, _, fourth = files_of(tmp_path)
    for file in (second, fourth):
        DAMAGES[damage](file, first)

    with logged_warnings() as warnings:
        assert shard.transfer("LOAD", LOADED).num_blocks == 1
    assert len(warnings) == (damage != "vanished")
    assert shard.compute(LOADED, point=1) == cold
    assert shard.transfer("SAVE", LOADED).bytes == saved.bytes // 2
    assert shard.transfer("LOAD", SAVED) == saved


@pytest.mark.parametrize(("case", "kind"), [("gemma3", "window"), ("qwen35", "state")])
def test_a_bad_window_or_state_leaves_no_point_to_resume_from(models, tmp_path, case, kind):
    shard = Shard(models(case), tmp_path)
    shard.save()
    flip_a_bit(files_of(tmp_path, kind)[0], None)
    assert shard.transfer("LOAD", LOADED).resume_points == []
    assert shard.transfer("FIND").resume_points == []


def test_the_least_recently_used_prefix_is_evicted_from_its_end(models, tmp_path):
    file_bytes = Shard(models(), tmp_path / "sizes").save().bytes // POINT
    shard = Shard(models(), tmp_path / "cache", max_bytes=int(10.9 * file_bytes))
    prompts = [[token, *PROMPT[1:]] for token in range(3)]
    for index in (0, 1, 0, 2):
        shard.save(prompts[index])
    assert [shard.find(prompt) for prompt in prompts] == [4, 2, 4]


def test_a_prefix_that_is_larger_than_the_folder_keeps_its_start(models, tmp_path):
    file_bytes = Shard(models(), tmp_path / "sizes").save().bytes // POINT
    shard = Shard(models(), tmp_path / "cache", max_bytes=3 * file_bytes)
    with logged_warnings() as warnings:
        assert shard.save().num_blocks == shard.find() == 2
    assert "room for only 64 tokens" in warnings[0]


def fail_with(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_read_only_disk_is_read_and_logs_once_that_it_cannot_save(models, tmp_path, monkeypatch):
    shard = Shard(models(), tmp_path)
    saved = shard.save()
    for method in ("create", "touch"):
        monkeypatch.setattr(CacheFolder, method, fail_with(errno.EROFS))
    with logged_warnings() as warnings:
        assert shard.transfer("LOAD", LOADED) == saved
        assert shard.transfer("SAVE", LOADED).num_blocks == POINT
        assert [shard.save(OTHER_PROMPT).num_blocks for _ in range(2)] == [0, 0]
    assert ["Read-only" in warning for warning in warnings] == [True]


def test_a_lack_of_descriptors_is_a_miss_that_keeps_the_files(models, tmp_path, monkeypatch):
    shard = Shard(models(), tmp_path)
    saved = shard.save()
    with monkeypatch.context() as patch:
        patch.setattr(CacheFolder, "open", fail_with(errno.EMFILE))
        assert shard.transfer("LOAD", LOADED).num_blocks == 0
    assert shard.transfer("LOAD", LOADED) == saved


def test_the_files_go_in_a_subfolder_of_the_users(models, tmp_path):
    tmp_path.chmod(0o755)
    folder = open_folder(DiskCacheOptions(str(tmp_path)), models().backend)
    assert (folder.path.parent, tmp_path.stat().st_mode & 0o777) == (tmp_path, 0o755)


def test_a_write_that_fills_the_disk_leaves_no_file(models, tmp_path, monkeypatch):
    create = CacheFolder.create

    @contextmanager
    def create_on_full_disk(*arguments):
        with create(*arguments), Path("/dev/full").open("wb") as full:
            yield full

    monkeypatch.setattr(CacheFolder, "create", create_on_full_disk)
    with logged_warnings() as warnings:
        assert Shard(models(), tmp_path).save().num_blocks == 0
    assert "No space left" in warnings[0]
    assert [file.name for file in tmp_path.iterdir()] == [".usage"]


def test_only_a_full_or_read_only_disk_lets_a_server_start_without_its_folder(
    models, tmp_path, monkeypatch
):
    backend, options = models().backend, DiskCacheOptions(str(tmp_path / "file" / "cache"))
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot use --prefix-cache-dir .*Not a directory"):
        open_folder(options, backend)
    with pytest.raises(UserError, match="--prefix-cache-dir needs the cpu backend"):
        open_folder(options, ReferenceBackend())
    monkeypatch.setattr(os, "mkdir", fail_with(errno.ENOSPC))
    with logged_warnings() as warnings:
        assert open_folder(options, backend) is None
    assert "No space left" in warnings[0]


def test_a_new_stream_waits_for_the_old_ones_load_and_refuses_its_next(
    models, tmp_path, monkeypatch
):
    shard, has_begun, may_end = Shard(models(), tmp_path), threading.Event(), threading.Event()
    monkeypatch.setattr(PrefixStore, "transfer", lambda *_: has_begun.set() or may_end.wait())
    with ThreadPoolExecutor(2) as threads:
        threads.submit(shard.transfer, "LOAD", LOADED)
        assert has_begun.wait(TIMEOUT)
        new_stream = threads.submit(shard.disk.begin_stream, STREAM + 1)
        try:
            with pytest.raises(TimeoutError):
                new_stream.result(0.05)
        finally:
            may_end.set()
    with pytest.raises(StreamReplacedError):
        shard.transfer("LOAD", LOADED)
