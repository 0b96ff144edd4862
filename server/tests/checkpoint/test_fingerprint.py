"""Fingerprints follow what a shard has loaded: every value of it, and nothing but the values."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_files import copy_fixture, edit_json, edit_tensors, pickled, read_json, read_tensors
from passes import all_logits
from shard_threads import run_shards
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.checkpoint.fingerprint import Fingerprints
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.checkpoint.storage import open_file
from text_generation_server.runner.model import Model
from text_generation_server.service.server import require_same_on_all_nodes
from text_generation_server.utils.errors import UserError

QUERY = "model.layers.0.self_attn.q_proj"
QUERY_A, QUERY_B = (f"base_model.model.{QUERY}.lora_{side}.weight" for side in "AB")
PACKED = f"{QUERY}.qweight"


@pytest.fixture
def model(tmp_path):
    """A GPTQ checkpoint with its settings in a file of their own, and an adapter in `poet`."""
    directory = copy_fixture("qwen2-gptq", tmp_path)
    edit_tensors(directory, {})
    (directory / "model.safetensors.index.json").unlink()
    settings = read_json(directory / "config.json")["quantization_config"]
    (directory / "quantize_config.json").write_text(json.dumps(settings))
    edit_json(directory / "config.json", quantization_config=None)
    width = read_tensors(directory)[PACKED].shape[1]
    (adapter := directory / "poet").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    factors = {QUERY_A: torch.ones(2, width), QUERY_B: torch.ones(width, 2)}
    save_file(factors, adapter / "adapter_model.safetensors")
    return directory


class Shard:
    """Has opened the files, as `serve` does."""

    def __init__(self, directory, group=None, backend="reference", **flags):
        self.checkpoint = Checkpoint.open(str(directory), **flags)
        self.adapters = [Adapter.open("poet", str(directory / "poet"))]
        self.backend = create_backend(BackendOptions(backend, "float32", 1), group)
        self.fingerprints = Fingerprints(self.checkpoint, self.adapters, with_tokenizer=True)

    def load(self):
        return Model(self.checkpoint, self.backend, self.adapters)


def fingerprints(directory, **options):
    (shard := Shard(directory, **options)).load()
    return shard.fingerprints.of_loaded()


def differences(before, after):
    assert before.keys() == after.keys() == {"config", "weights", "tokenizer", "adapter poet"}
    return {part for part in before if before[part] != after[part]}


def flip_bit(path, name, index=-1):
    """Changes one value as little as can be, in place: sizes, headers and the inode all stay."""
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[index:][:1].view(torch.uint8)[0] ^= 1
    save_file(tensors, scratch := path.with_name("scratch"))
    path.write_bytes(scratch.read_bytes())
    scratch.unlink()


def add_template(directory):
    (directory / "additional_chat_templates").mkdir()
    (directory / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")


def editing(name, **changes):
    return lambda directory: edit_json(directory / name, **changes)


CHANGES = {
    "weights": lambda model: flip_bit(model / "model.safetensors", PACKED),
    "config": editing("config.json", rms_norm_eps=0.01),
    "tokenizer": editing("tokenizer.json", normalizer={"type": "Lowercase"}),
    "adapter poet": lambda model: flip_bit(model / "poet/adapter_model.safetensors", QUERY_B),
}


@pytest.mark.parametrize(
    ("part", "change"),
    [
        *CHANGES.items(),
        ("config", editing("quantize_config.json", checkpoint_format="gptq_v2")),
        ("tokenizer", editing("tokenizer_config.json", chat_template="{{ messages }}")),
        ("tokenizer", editing("generation_config.json", eos_token_id=7)),
        ("tokenizer", add_template),
        ("adapter poet", editing("poet/adapter_config.json", lora_alpha=9)),
    ],
)
def test_a_change_shows_in_its_own_part_only(model, part, change):
    before = fingerprints(model)
    change(model)
    assert differences(before, fingerprints(model)) == {part}


def test_the_rope_flags_are_part_of_the_config(model):
    assert differences(fingerprints(model), fingerprints(model, rope_factor=2.0)) == {"config"}


def test_one_bit_anywhere_in_the_weights_shows(model):
    seen = [fingerprints(model)["weights"]]
    for name, tensor in read_tensors(model).items():
        if "layers.1" not in name and not name.endswith("g_idx"):  # Few of its values are valid.
            flip_bit(model / "model.safetensors", name, tensor.numel() // 3)
            seen.append(fingerprints(model)["weights"])
    assert len(set(seen)) == len(seen) > 20


def test_the_same_tensors_in_other_files_are_no_change(model):
    before, tensors = fingerprints(model), list(read_tensors(model).items())
    copy = shutil.copytree(model, model.with_name("copy"), copy_function=shutil.copyfile)
    assert fingerprints(copy) == before
    (copy / "model.safetensors").unlink()
    for index in (1, 2):
        save_file(dict(tensors[index - 1 :: 2]), copy / f"model-0000{index}-of-00002.safetensors")
    assert fingerprints(copy) == before


def test_each_rank_has_a_fingerprint_of_its_own_part(model):
    def by_rank():
        return run_shards(2, lambda group: fingerprints(model, group=group))

    before = by_rank()
    flip_bit(model / "model.safetensors", PACKED)  # In the last head.
    assert list(map(differences, before, by_rank())) == [set(), {"weights"}]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (CHANGES["weights"], "/model.safetensors"),
        (CHANGES["adapter poet"], "adapter_model.safetensors"),
        (CHANGES["tokenizer"], "the tokenizer's files"),
        (lambda model: edit_tensors(model, {PACKED: None}), "/model.safetensors"),
        (lambda model: (model / "model.safetensors").write_bytes(b""), "/model.safetensors"),
        (lambda model: (model / "model.safetensors").unlink(), "/model.safetensors"),
    ],
)
def test_a_file_that_changes_during_the_load_is_refused(model, change, named):
    (shard := Shard(model)).load()
    change(model)
    with pytest.raises(UserError, match=f"changed on disk while the model was loading: .*{named}"):
        shard.fingerprints.of_loaded()


def test_a_change_that_is_undone_before_the_load_ends_is_refused(model):
    shard = Shard(model)
    CHANGES["weights"](model)
    shard.load()
    CHANGES["weights"](model)
    with pytest.raises(UserError, match="changed on disk"):
        shard.fingerprints.of_loaded()


def test_identical_files_may_be_copied_in_during_the_load(model):
    before = fingerprints(model)
    (shard := Shard(model)).load()
    shutil.copytree(model.rename(model.with_name("old")), model)
    assert shard.fingerprints.of_loaded() == before


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_loaded_weights_do_not_follow_their_file(model, backend, name):
    """Both kinds of file are mapped while a part is read, and a mapping would show later writes."""
    if name.endswith(".bin"):
        (model / name).write_bytes(pickled(read_tensors(model)))
        (model / "model.safetensors").unlink()

    def work(group):
        loaded = Shard(model, group, backend).load()
        before = all_logits(loaded, [1, 2, 3])
        if group.rank == 0:
            with (model / name).open("r+b") as file:
                file.write(bytes((model / name).stat().st_size))
        return all_logits(loaded, [1, 2, 3]).equal(before)

    assert run_shards(2, work) == [True, True]


def test_tensors_of_any_size_and_type_are_recorded(tmp_path):
    tensors = {
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4, dtype=torch.bfloat16),
        "strided": torch.arange(6.0)[::6],
        "flags": torch.ones(2, dtype=torch.bool),
    }
    (path := tmp_path / "pytorch_model.bin").write_bytes(pickled(tensors))
    file = open_file(path)
    assert all(file.load(name).equal(tensor) for name, tensor in tensors.items())
    assert len(file.digests) == len(tensors)


@pytest.mark.parametrize("rows", [[slice(0, 1), slice(1, 2)], list(torch.tensor([[0], [1]]))])
def test_parts_of_one_tensor_cannot_change_places_unnoticed(tmp_path, rows):
    def digests(values):
        save_file({"experts": torch.tensor(values)}, path := tmp_path / "model.safetensors")
        file = open_file(path)
        for index in rows:
            file.load("experts", [index])
        return file.digests

    assert digests([[1.0], [2.0]]) != digests([[2.0], [1.0]])


@pytest.mark.parametrize("part", ["config", "weights", "adapter poet"])
def test_nodes_with_different_files_are_refused(model, part):
    directories = [model, shutil.copytree(model, model.with_name("copy"))]

    def compare(group):
        shard = Shard(directories[group.rank], group)
        require_same_on_all_nodes(shard.backend, shard.adapters, shard.fingerprints)

    run_shards(2, compare)
    CHANGES[part](directories[1])
    with pytest.raises(UserError, match=f"differ in their {part}: .* give every node the same"):
        run_shards(2, compare)
