"""Weights in `pytorch_model.bin`."""

import io
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from checkpoint_files import copy_fixture, fixture_path, pickled, read_tensors
from clean_logits import assert_same_as_fixture, logprobs
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.utils.errors import UserError

NAME = "gpt-neox-gptq"
TENSORS = read_tensors(fixture_path(NAME))


@pytest.fixture
def file(tmp_path):
    """Where the weights go, in a directory with the fixture's settings."""
    for path in fixture_path(NAME).glob("*.json"):
        shutil.copy(path, tmp_path)
    (tmp_path / "training_args.bin").write_text("not weights")
    return tmp_path / "pytorch_model.bin"


def zipped_again(tensors):
    result = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(pickled(tensors))) as source,
        zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return result.getvalue()


def as_transposed_parameters(tensors):
    strided = {name: t.T.contiguous().T if t.ndim == 2 else t for name, t in tensors.items()}
    return pickled({n: torch.nn.Parameter(t, t.is_floating_point()) for n, t in strided.items()})


def before_zip_files(tensors):
    return pickled(tensors, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("save", [pickled, zipped_again, as_transposed_parameters])
def test_one_file_gives_the_same_answers(file, save):
    file.write_bytes(save(TENSORS))
    assert_same_as_fixture(file.parent, NAME)


def test_auto_gptq_names_its_file_after_the_settings(file):
    file.with_name("gptq_model-4bit-128g.bin").write_bytes(pickled(TENSORS))
    assert_same_as_fixture(file.parent, NAME)


def test_shards_give_the_same_answers_and_a_missing_one_is_named(file):
    shards = [file.with_name(f"pytorch_model-0000{index}-of-00002.bin") for index in (1, 2)]
    for index, shard in enumerate(shards):
        shard.write_bytes(pickled(dict(list(TENSORS.items())[index::2])))
    assert_same_as_fixture(file.parent, NAME)
    shards[1].unlink()
    with pytest.raises(UserError, match=f"lacks {shards[1].name}"):
        logprobs(file.parent)


def test_safetensors_are_preferred(tmp_path):
    directory = copy_fixture(NAME, tmp_path)
    (directory / "pytorch_model.bin").write_text("never opened")
    assert_same_as_fixture(directory, NAME)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs the process's mappings")
def test_the_file_is_mapped_until_all_is_read_and_parts_are_copies(file):
    weight = torch.randn(64, 32)
    file.with_name("quantize_config.json").unlink()
    file.with_name("config.json").write_text('{"model_type": "llama"}')
    file.write_bytes(pickled({"layer.weight": weight}))
    checkpoint = Checkpoint.open(str(file.parent))
    regions = [
        WeightSlice(),
        WeightSlice(range(8, 16)),
        WeightSlice(None, slice(8)),
        WeightSlice(None, torch.tensor([5, 2])),
    ]
    parts = [checkpoint.dense("layer", 32, 64, region).weight for region in regions]
    assert str(file) in Path("/proc/self/maps").read_text()
    checkpoint.check_all_read()
    assert str(file) not in Path("/proc/self/maps").read_text()
    assert all(map(torch.equal, parts, [weight, weight[:, 8:16], weight[:8], weight[[5, 2]]]))


def test_code_in_a_pickle_is_named_and_not_run(file):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(file.with_name("ran")),)

    file.write_bytes(pickled(TENSORS | {"extra": MakesDirectory()}))
    with pytest.raises(UserError, match=r"pytorch_model\.bin would run \w+\.mkdir"):
        logprobs(file.parent)
    assert not file.with_name("ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: pickled(TENSORS)[:-100], "is truncated or damaged"),
        (lambda: before_zip_files(TENSORS), "is in the format from before torch 1.6"),
        (lambda: b"", "is truncated or damaged"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda: pickled({"state_dict": TENSORS}), "holds something other than plain tensors"),
        (lambda: pickled({"a.bias": torch.zeros(1).expand(2**40)}), "holds something other"),
    ],
)
def test_an_unusable_file_is_named(file, content, message):
    file.write_bytes(content())
    with pytest.raises(UserError, match=rf"pytorch_model\.bin {message}"):
        logprobs(file.parent)
