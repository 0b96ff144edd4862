"""Reading, writing and editing checkpoint directories in tests, without the code under test."""

import io
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"


def fixture_path(name):
    """The directory of a fixture checkpoint such as `qwen2-exl2`."""
    return next(FIXTURES.glob(f"*/{name}"), None) or next(FIXTURES.glob(f"*/models/{name}"))


def copy_fixture(name, parent):
    return Path(shutil.copytree(fixture_path(name), parent / name))


def read_json(path):
    return json.loads(path.read_text())


def shards_up_to(count, directory):
    """A shard needs a head of its own, and `qwen3-exl3` has only two."""
    return min(count, read_json(directory / "config.json")["num_attention_heads"])


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def read_tensors(directory):
    files = sorted(directory.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def edit_tensors(directory, changes):
    """Rewrites the weights as one file. A change to None removes the tensor."""
    tensors = read_tensors(directory) | changes
    kept = {
        name: tensor.clone().contiguous() for name, tensor in tensors.items() if tensor is not None
    }
    for file in directory.glob("*.safetensors"):
        file.unlink()
    save_file(kept, directory / "model.safetensors")


def pickled(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def write_checkpoint(directory, tensors, **config):
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    edit_tensors(directory, tensors)
    return str(directory)
