"""Packed matrices for tests: generated ones, and those that each format's own tools made."""

import torch
from safetensors.torch import load_file

from checkpoint_files import FIXTURES, read_json, write_checkpoint
from text_generation_server.bits import pack
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.matrix import CodedScales, Group, PackedMatrix


def random_matrix(groups, columns, scales=torch.float16, zeros=False, permuted=False):
    """`groups` are (rows, bits). `scales` is a type, or how many columns share a coded unit."""
    groups = tuple(Group(*group) for group in groups)
    rows, shape = sum(group.rows for group in groups), (len(groups), columns)
    words = torch.cat([pack(torch.randint(2**g.bits, (g.rows, columns)), g.bits) for g in groups])
    largest = torch.tensor([[2.0**-group.bits] for group in groups])
    if isinstance(scales, torch.dtype):
        table = (torch.rand(shape) * largest).to(scales)
    else:  # Units of wide groups are float16 subnormals.
        units = (torch.rand(shape) * largest / 256).half()[:, torch.arange(columns) // scales]
        table = CodedScales(torch.randint(16, shape, dtype=torch.uint8), units)
    points = torch.stack([torch.randint(1, 2**g.bits, (columns,)) for g in groups]).byte()
    order = torch.randperm(rows) if permuted else None
    return PackedMatrix(words, groups, table, points if zeros else None, order, rows)


def fixture_cases(*formats):
    cases = {}
    for name in formats:
        listing = read_json(FIXTURES / name / "layers.json")
        for case in listing["cases"] if isinstance(listing, dict) else listing:
            cases[case["name"]] = case | {"quant_method": name}
    return cases


def fixture_tensors(case):
    stored = load_file(FIXTURES / case["quant_method"] / "layers.safetensors")
    prefix = f"{case['name']}."
    return {key.removeprefix(prefix): it for key, it in stored.items() if key.startswith(prefix)}


def fixture_matrix(case, directory):
    """The matrix, its bias, and the float16 [inputs, outputs] that the format's tools decode."""
    parts = fixture_tensors(case)
    expected = parts.pop("expected" if "expected" in parts else "weight")
    tensors = {f"layer.{part}": tensor for part, tensor in parts.items()}
    checkpoint = Checkpoint.open(write_checkpoint(directory, tensors, quantization_config=case))
    matrix = checkpoint.matrix("layer", case["in_features"], case["out_features"])
    return matrix, parts.get("bias"), expected.T
