"""The matrices and checkpoints in `fixtures/floats`."""

import torch
from safetensors.torch import load_file

from checkpoint_files import FIXTURES, read_json, write_checkpoint
from text_generation_server.checkpoint import Checkpoint

FLOATS = FIXTURES / "floats"
SETTINGS = read_json(FLOATS / "layers.json")
MODELS = sorted(path.parent.name for path in FLOATS.glob("models/*/config.json"))


def layer(name):
    """A matrix's tensors by suffix, and the [inputs, outputs] that its library decodes."""
    stored = load_file(FLOATS / "layers.safetensors")
    parts = {key.split("/")[1]: it for key, it in stored.items() if key.startswith(f"{name}/")}
    return parts, parts.pop("expected").T


def open_layer(directory, parts, settings, quantize=None):
    """A checkpoint whose one module is `layer`."""
    tensors = {f"layer.{suffix}": tensor for suffix, tensor in parts.items()}
    path = write_checkpoint(directory, tensors, quantization_config=settings)
    return Checkpoint.open(path, quantize=quantize)


def regions(inputs, outputs):
    """Pairs of stored rows and columns, which cut through blocks and reach the padding."""
    stored = inputs + -inputs % 32
    rows = [None, range(32), range(32, stored), range(stored - 32, stored)]
    columns = [slice(None), slice(5, 19), slice(19, None), torch.tensor([outputs - 1, 2, 17, 2])]
    return list(zip(rows, columns, strict=True))


def part_of(expected, rows, columns):
    """What a region of `expected` [inputs, outputs] holds. Its padding is zeros."""
    if rows is None:
        return expected[:, columns]
    return torch.nn.functional.pad(expected, (0, 0, 0, 31))[rows.start : rows.stop, columns]
