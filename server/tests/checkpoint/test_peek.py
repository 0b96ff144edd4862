"""Reading a model's headers and small tensors while its weights stay on the Hub."""

import pytest
import torch

from checkpoint_files import fixture_path, read_tensors
from stand_in_hub import MODEL, files_of, serving_hub
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.repository import Repository
from text_generation_server.utils.errors import UserError

SOURCE = fixture_path("qwen2-gptq")
FIRST, SECOND = (f"model-0000{index}-of-00002.safetensors" for index in (1, 2))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["main"] = files_of(SOURCE)
        yield hub


def test_headers_and_layouts_come_without_the_weights(hub, tmp_path):
    repository, stored = Repository.open(MODEL, download=False), read_tensors(SOURCE)
    headers = {name: repository.tensors.header(name) for name in repository.tensors}
    assert {name: (header.shape, header.nbytes) for name, header in headers.items()} == {
        name: (tensor.shape, tensor.nbytes) for name, tensor in stored.items()
    }
    checkpoint = Checkpoint(repository)
    for module in (f"model.layers.{layer}.self_attn.q_proj" for layer in range(2)):
        expected = stored[f"{module}.g_idx"].argsort(stable=True)
        assert torch.equal(checkpoint.matrix_header(module, 192, 192).weight.permutation, expected)
    assert 0 < hub.sent[FIRST] + hub.sent[SECOND] < 20_000
    assert not list(tmp_path.rglob("*.safetensors"))


def test_every_tensor_is_read_from_its_own_range_and_only_once(hub):
    tensors, stored = Repository.open(MODEL, download=False).tensors, read_tensors(SOURCE)
    for name in [*reversed(stored), *stored]:
        assert torch.equal(tensors.load(name), stored[name])
    for name in (FIRST, SECOND):
        assert hub.sent[name] == (SOURCE / name).stat().st_size


def test_files_in_the_cache_are_read_there(hub):
    (Repository.open(MODEL).directory / SECOND).unlink()
    hub.sent.clear()
    assert set(Repository.open(MODEL, download=False).tensors) == read_tensors(SOURCE).keys()
    assert set(hub.sent) == {SECOND}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:5],
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b'"shape"', b'"shade"'),
        lambda data: data.replace(b"[192]", b"[193]"),
    ],
)
def test_a_damaged_header_is_named(hub, damage):
    hub.branches["main"][SECOND] = damage(hub.branches["main"][SECOND])
    with pytest.raises(UserError, match=f"{SECOND} is truncated or damaged on the Hub"):
        Repository.open(MODEL, download=False)


def test_what_cannot_be_read_in_parts_must_be_downloaded_first(hub):
    hub.serves_ranges = False
    with pytest.raises(UserError, match=r"does not serve parts .*download-weights"):
        Repository.open(MODEL, download=False)
    config = hub.branches["main"]["config.json"]
    hub.branches["old"] = {"config.json": config, "pytorch_model.bin": b"never fetched"}
    with pytest.raises(UserError, match=r"only pickled weights.*download-weights"):
        Repository.open(MODEL, "old", download=False)
