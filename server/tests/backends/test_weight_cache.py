"""A start that maps its weights must be the same as one without a cache, or else not map them."""

import errno
import gc
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from checkpoint_files import copy_fixture, edit_json, edit_tensors, fixture_path, read_tensors
from float_fixtures import FLOATS, MODELS
from gguf_files import GGUF, NAMES, gguf_path
from logged import logged_from
from packed_matrices import random_matrix
from passes import all_logits
from random_models import save_random_model
from shard_threads import run_shards
from text_generation_server._kernels import Arena, Matrix
from text_generation_server.backends.cpu import CpuBackend
from text_generation_server.backends.cpu.matrices import KERNELS
from text_generation_server.backends.options import WeightCacheOptions
from text_generation_server.backends.weight_cache import WeightCache, file, huge_pages, keys
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.fingerprint import Fingerprints
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.checkpoint.storage import RecordedFile
from text_generation_server.distributed.group import ALONE
from text_generation_server.runner.model import load_model
from text_generation_server.utils.errors import UserError

EXL2, GPTQ = fixture_path("llama-exl2"), fixture_path("qwen2-gptq")
TOKENS = [5, 17, 3, 40, 9]
HUGE_PAGE = 2 << 20


class Start:
    """Loads a model in the order that `serve` does. Without a `folder` it uses no cache."""

    def __init__(
        self, path, folder=None, size=1, dtype="float16", group=ALONE, impl=None, lora=None, **flags
    ):
        self.backend = CpuBackend(dtype, 1, group=group)
        self.checkpoint = Checkpoint.open(str(path), **flags)
        self._impl, self._adapters = impl, [Adapter.open("a", str(lora))] if lora else []
        self.digests = Fingerprints(self.checkpoint, self._adapters, with_tokenizer=False)
        options = WeightCacheOptions(str(folder and folder.parent), size if folder else 0)
        with logged_from("INFO") as self.opening_log:
            self.cache = WeightCache(self.backend, options)
            self.cache.attach(self.checkpoint, group.info, impl)
        self.is_mapped = any(line.startswith("Mapped") for line in self.opening_log)

    def load(self):
        with logged_from("INFO") as self.loading_log:
            self.model = load_model(self.checkpoint, self.backend, self._adapters, self._impl)
        self.fingerprints = self.digests.of_loaded()
        return self

    def save(self):
        with logged_from("INFO") as self.saving_log:
            self.cache.save()
            self.cache.wait()
        return self

    def outcome(self):
        return all_logits(self.model, TOKENS).tolist(), self.fingerprints, self.model.load_note


def start(*arguments, **options):
    return Start(*arguments, **options).load().save()


def entries(folder):
    return sorted(folder.glob("*.cache"))


def mapped_inodes(folder):
    lines = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    return {int(line[4]) for line in lines if line[5:] and line[5].startswith(str(folder))}


def overwrite(path, offset, change=1):
    with path.open("r+b") as stored:
        stored.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        (byte,) = stored.read(1)
        stored.seek(-1, os.SEEK_CUR)
        stored.write(bytes([byte ^ change]))


@pytest.fixture(autouse=True)
def _map_on_any_file_system(monkeypatch):
    monkeypatch.setenv(huge_pages.SHARING_VARIABLE, "always")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "shardline-weights"


@pytest.fixture
def loaded(monkeypatch):
    """The name and the number of axes of each tensor that is read from a checkpoint."""
    found, load = [], RecordedFile.load

    def recording(self, name, part=()):
        tensor = load(self, name, part)
        found.append((name, tensor.squeeze().dim()))
        return tensor

    monkeypatch.setattr(RecordedFile, "load", recording)
    return found


def assert_second_start_maps(path, folder, loaded, **options):
    plain, first = start(path, **options), start(path, folder, **options)
    loaded.clear()
    second = start(path, folder, **options)
    assert (first.is_mapped, second.is_mapped, second.saving_log) == (False, True, [])
    assert plain.outcome() == first.outcome() == second.outcome()
    roundings = [[x for x in each.loading_log if "Rounding" in x] for each in (plain, second)]
    assert roundings[0] == roundings[1]
    # Convolutions, learned positions and MLA's second projection are read at every start.
    exempt = ("conv", "position_embd", "wpe", "_b.weight", "lora_")
    assert [name for name, axes in loaded if axes > 1 and not any(x in name for x in exempt)] == []


USUAL_GGUF = {"llama-q4-k-m", "qwen3-moe-nvfp4", "gemma4", "gpt-oss"}
CHECKPOINTS = [
    *map(fixture_path, ("llama-exl2", "qwen2-gptq", "gpt-neox-awq", "qwen2-exl3", "qwen3-exl3")),
    *(FLOATS / "models" / name for name in MODELS),
    *(
        pytest.param(gguf_path(name), marks=[] if name in USUAL_GGUF else pytest.mark.exhaustive)
        for name in NAMES
    ),
]


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: path.name)
def test_every_format_is_mapped_without_reading_a_matrix(path, folder, loaded):
    assert_second_start_maps(path, folder, loaded)


@pytest.mark.parametrize("quantize", [None, "bitsandbytes-nf4", "fp8"])
def test_dense_weights_and_those_quantized_at_load_are_mapped(quantize, tmp_path, folder, loaded):
    save_random_model(model := tmp_path / "model", "mixtral", torch.bfloat16)
    assert_second_start_maps(model, folder, loaded, quantize=quantize)


def test_the_generic_path_maps_its_matrices(folder, loaded):
    assert_second_start_maps(GPTQ, folder, loaded, impl="transformers")


def test_a_stored_copy_of_a_tied_head_is_compared_only_once(tmp_path, folder, loaded):
    save_random_model(model := tmp_path / "model", "llama", tie_word_embeddings=True)
    edit_tensors(model, {"lm_head.weight": read_tensors(model)["model.embed_tokens.weight"] * 2})
    assert_second_start_maps(model, folder, loaded)


@pytest.mark.parametrize("name", ["llama-exl2", "qwen2-gptq", "qwen3-exl3"])
def test_each_shard_has_an_entry_of_its_own(name, folder):
    def on_two_shards(folder):
        def work(group):
            return start(fixture_path(name), folder, group=group).outcome()

        with logged_from("INFO") as log:
            return run_shards(2, work), sum(line.startswith("Mapped") for line in log)

    (plain, _), first, second = on_two_shards(None), on_two_shards(folder), on_two_shards(folder)
    assert (first, second) == ((plain, 0), (plain, 2))
    assert len(entries(folder)) == 2


def test_an_adapter_shares_the_entry_of_its_model(folder):
    path, lora = gguf_path("llama-fused"), GGUF / "llama-fused-lora"
    start(path, folder)
    adapted = start(path, folder, lora=lora)
    assert (adapted.is_mapped, adapted.saving_log) == (True, [])
    assert adapted.outcome() == start(path, lora=lora).outcome()


def test_an_entry_that_lacks_some_weights_is_extended(folder, loaded):
    partial = Start(GPTQ, folder)
    width = partial.checkpoint.config.values["hidden_size"]
    partial.checkpoint.matrix("model.layers.0.self_attn.q_proj", width, width)
    partial.save()
    extended = start(GPTQ, folder)
    assert extended.is_mapped and extended.saving_log[0].startswith("Saved")
    loaded.clear()
    last = start(GPTQ, folder)
    assert (last.is_mapped, last.saving_log, max(axes for _, axes in loaded)) == (True, [], 1)
    assert extended.outcome() == last.outcome() == start(GPTQ).outcome()


def test_nodes_compare_their_files_without_reading_them_again(folder, loaded):
    expected, first = Start(GPTQ).digests.of_whole_model(), Start(GPTQ, folder)
    assert first.digests.of_whole_model() == expected
    first.save()
    loaded.clear()
    assert (Start(GPTQ, folder).digests.of_whole_model(), loaded) == (expected, [])


def test_replicas_that_start_together_end_up_with_one_file(folder):
    replicas = [Start(EXL2, folder).load() for _ in range(2)]
    for replica in replicas:
        replica.cache.save()
    for replica in replicas:
        replica.cache.wait()
    (entry,) = entries(folder)
    assert mapped_inodes(folder) == {entry.stat().st_ino}
    assert replicas[0].outcome() == replicas[1].outcome() == start(EXL2).outcome()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]


def test_an_entry_in_small_pages_is_copied(folder, loaded, monkeypatch):
    if not huge_pages._has_private_huge_pages():
        pytest.skip("without transparent huge pages a mapping is never the slower")
    expected = start(EXL2, folder).outcome()
    gc.collect()
    (entry,) = entries(folder)
    content = entry.read_bytes()
    with entry.open("wb", buffering=0) as stored:  # A folio is no larger than the write.
        for offset in range(0, len(content), 4096):
            stored.write(content[offset : offset + 4096])
    monkeypatch.delenv(huge_pages.SHARING_VARIABLE)
    loaded.clear()
    second = start(EXL2, folder)
    assert "a private copy decodes faster" in second.opening_log[0]
    assert (mapped_inodes(folder), max(axes for _, axes in loaded)) == (set(), 1)
    assert second.outcome() == expected


def test_the_test_for_huge_pages_agrees_with_the_kernels_count(folder):
    def huge_kib():
        lines = map(str.split, Path("/proc/self/smaps_rollup").read_text().splitlines())
        return sum(int(line[1]) for line in lines if line[0].endswith("PmdMapped:"))

    if not huge_pages._has_private_huge_pages():
        pytest.skip("without transparent huge pages a mapping is never the slower")
    start(EXL2, folder)
    gc.collect()
    with entries(folder)[0].open("rb") as stored:
        before, arena = huge_kib(), Arena.mapped(stored, HUGE_PAGE)
        arena.checksum(1)
        assert huge_pages.is_slower_mapped(stored.fileno()) == (huge_kib() == before)


def test_an_entry_on_a_network_file_system_is_never_mapped(folder, monkeypatch):
    kinds = {"/": "ext4", str(folder.parent.resolve()): "nfs4"}
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    first, second = start(EXL2, folder), start(EXL2, folder)
    assert "on nfs4" in first.saving_log[1] and "on nfs4" in second.opening_log[0]
    assert mapped_inodes(folder) == set()
    assert second.outcome() == first.outcome()


def test_an_entry_that_cannot_be_replaced_stays(folder, monkeypatch):
    start(EXL2, folder)
    with monkeypatch.context() as patch:
        patch.setattr(keys, "code_version", lambda: "the next release")
        assert "more than the limit" in start(EXL2, folder, size=0.001).saving_log[0]
    assert Start(EXL2, folder).is_mapped


def test_the_users_own_folder_is_left_as_it_is(folder):
    folder.parent.chmod(0o755)
    (own := folder.parent / "own.cache").write_bytes(bytes(2 * HUGE_PAGE))
    assert start(EXL2, folder, size=1.5 * HUGE_PAGE / 2**30).saving_log[0].startswith("Saved")
    assert own.exists() and stat.S_IMODE(folder.parent.stat().st_mode) == 0o755


def test_an_edit_that_keeps_the_size_and_the_mtime_is_noticed(tmp_path, folder):
    shutil.copy(gguf_path("llama"), path := tmp_path / "model.gguf")
    before, status = start(path, folder), path.stat()
    overwrite(path, -200)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = start(path, folder)
    assert not after.is_mapped
    assert before.fingerprints != after.fingerprints
    assert after.outcome() == start(path).outcome()
    assert len(entries(folder)) == 1


def test_files_with_the_same_inode_and_times_are_told_apart(tmp_path, folder):
    shutil.copy(gguf_path("llama"), path := tmp_path / "model.gguf")
    checkpoint = Checkpoint.open(str(path))
    before, content = keys.of(checkpoint, None), path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + content[len(content) // 2 :][::-1])
    assert keys.of(checkpoint, None).version != before.version


def test_other_settings_and_other_code_do_not_share_an_entry(tmp_path, folder, monkeypatch):
    model = copy_fixture("qwen2-gptq", tmp_path)
    start(model, folder)
    assert not Start(model, folder, dtype="float32").is_mapped
    assert Start(model, folder, dtype="bfloat16").is_mapped
    with monkeypatch.context() as patch:
        patch.setattr(keys, "code_version", lambda: "the next release")
        assert not Start(model, folder).is_mapped
    settings = Checkpoint.open(str(model)).config.values["quantization_config"]
    changed = settings | {"checkpoint_format": "gptq_v2"}
    edit_json(model / "config.json", quantization_config=changed)
    assert not Start(model, folder).is_mapped


def test_a_file_that_changes_during_a_mapped_load_is_refused(tmp_path, folder):
    shutil.copy(gguf_path("llama"), path := tmp_path / "model.gguf")
    start(path, folder)
    second = Start(path, folder)
    overwrite(path, -200)
    with pytest.raises(UserError, match="changed on disk while the model was loading"):
        second.load()


DAMAGES = {
    "a weight": lambda path: overwrite(path, 1000),
    "the index's position": lambda path: overwrite(path, -24, change=64),
    "the checksum": lambda path: overwrite(path, -1),
    "truncated": lambda path: os.truncate(path, HUGE_PAGE // 2),
    "empty": lambda path: os.truncate(path, 0),
    "a page cut out": lambda path: path.write_bytes(path.read_bytes()[4096:]),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_entry_is_rebuilt(damage, folder):
    expected = start(EXL2, folder).outcome()
    gc.collect()
    damage(*entries(folder))
    rebuilt = start(EXL2, folder)
    assert "cannot be used" in rebuilt.opening_log[0]
    mapped = start(EXL2, folder)
    assert (rebuilt.is_mapped, mapped.is_mapped) == (False, True)
    assert rebuilt.outcome() == mapped.outcome() == expected


@pytest.mark.parametrize(
    ("field", "value"),
    [(0, 3), (1, 3), (2, 0), (2, 1 << 20), (2, 1 << 62), (3, 1 << 30), (4, 8), (4, HUGE_PAGE)],
)
def test_a_record_with_wrong_sizes_is_refused(field, value):
    arena = Arena()
    matrix = arena.build(lambda: Matrix.dense(np.zeros((32, 64), np.uint8), "float32"))
    # The fields are the matrix's kind, its type, its inputs and columns, and its array's position.
    record = np.frombuffer(arena.record(arena.save_matrix(matrix)), np.uint64).copy()
    arena.matrix(arena.save_record(record.tobytes()))
    record[field] = value
    for wrong in (record, record[:field]):
        with pytest.raises(ValueError, match=r"stored matrix|outside its arena"):
            arena.matrix(arena.save_record(wrong.tobytes()))


def test_a_record_that_names_scales_beyond_its_tiles_is_refused():
    arena, weight = Arena(), random_matrix([(32, 4)], 96, scales=64)
    matrix = arena.build(lambda: KERNELS[weight.encoding](weight))
    # It ends with the set of scales that each tile reads, and the position of the sets.
    record = np.frombuffer(arena.record(arena.save_matrix(matrix)), np.uint64).copy()
    assert record[-4:-1].tolist() == [0, 0, 1]
    arena.matrix(arena.save_record(record.tobytes()))
    record[-2] = 3
    with pytest.raises(ValueError, match="more scales than tiles"):
        arena.matrix(arena.save_record(record.tobytes()))


def test_eviction_takes_the_least_recently_used_and_spares_what_is_mapped(folder):
    models = [gguf_path(name) for name in ("llama", "qwen2", "qwen3")]
    options = {"folder": folder, "size": 2.5 * HUGE_PAGE / 2**30}

    def cached():
        gc.collect()
        found = [Start(model, **options).is_mapped for model in models]
        gc.collect()
        return found

    for index in (0, 1, 0, 2):
        start(models[index], **options)
        gc.collect()
        time.sleep(0.02)  # Longer than a tick of the file system's clock.
    assert cached() == [True, False, True]
    running = [start(models[index], **options) for index in (0, 2)]
    assert "files in use take" in start(models[1], **options).saving_log[0]
    assert cached() == [True, False, True]
    shutil.rmtree(folder)
    assert running[0].outcome() == start(models[0]).outcome()


def fail_halfway(stored, arena, footer):
    stored.write(b"half of it")
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("problem", ["more than the limit", "the disk can spare", "No space left"])
def test_a_lack_of_room_is_only_logged(problem, folder, monkeypatch):
    if problem == "the disk can spare":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=HUGE_PAGE))
    if problem == "No space left":
        monkeypatch.setattr(file, "write", fail_halfway)
    first = start(EXL2, folder, size=0.001 if problem == "more than the limit" else 1)
    assert problem in first.saving_log[0]
    assert (list(folder.glob("*cache")), mapped_inodes(folder)) == ([], set())
    assert first.outcome() == start(EXL2).outcome()


def test_a_folder_that_cannot_be_made_is_only_logged(tmp_path):
    (tmp_path / "file").touch()
    first = start(EXL2, tmp_path / "file" / "weights")
    assert "Cannot keep the repacked weights" in first.opening_log[0]
    assert first.outcome() == start(EXL2).outcome()


KILLED_WRITER = """
import os, sys
from pathlib import Path
from text_generation_server.utils.cache_folder import CacheFolder
with CacheFolder(Path(sys.argv[1]), 1 << 30).create("entry", 1000):
    os._exit(0)
"""


def test_the_next_writer_removes_what_a_killed_one_left(folder):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, folder], check=True)
    (left,) = folder.glob("[!.]*")
    start(EXL2, folder)
    assert list(folder.glob("[!.]*")) == entries(folder) != [left]
