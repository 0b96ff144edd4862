"""The GGUF fixtures, and changed copies of them that the `gguf` package writes."""

from copy import deepcopy
from functools import cache

import gguf
import numpy as np
from safetensors.torch import load_file

from checkpoint_files import FIXTURES

GGUF = FIXTURES / "gguf"
SPLIT = "llama-q4-k-m"
NAMES = sorted(path.name.partition(".")[0] for path in GGUF.glob("*.expected.safetensors"))


def gguf_paths(name):
    return sorted([*GGUF.glob(f"{name}.gguf"), *GGUF.glob(f"{name}-0000*.gguf")])


def gguf_path(name):
    return gguf_paths(name)[0]


def expected_values(name):
    return load_file(GGUF / f"{name}.expected.safetensors")


def read_gguf(path):
    """The metadata, and each tensor as an array with its type. Quantized ones are bytes."""
    reader = gguf.GGUFReader(path)
    fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
    tensors = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}
    return {field.name: field.contents() for field in fields}, tensors


@cache
def _joined(name):
    parts = list(map(read_gguf, gguf_paths(name)))
    metadata = {key: value for key, value in parts[0][0].items() if not key.startswith("split.")}
    return metadata, {name: tensor for _, own in parts for name, tensor in own.items()}


def read_model(name):
    """A copy of a fixture's metadata and tensors, as one file would hold them."""
    return deepcopy(_joined(name))


def write_gguf(path, metadata, tensors):
    """A key or a tensor that is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if value is not None:
            getattr(writer, f"add_{_type_name(value)}")(key, value)
    writer.data_alignment = metadata.get("general.alignment") or writer.data_alignment
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _type_name(value):
    if type(value) is int:
        return "int32" if value < 0 else "uint32" if value < 2**32 else "uint64"
    return {bool: "bool", float: "float32", str: "string", list: "array"}[type(value)]


def floats(*values):
    return np.array(values, np.float32), gguf.GGMLQuantizationType.F32


def changed_copy(name, path, metadata=(), tensors=()):
    stored_metadata, stored_tensors = read_model(name)
    return write_gguf(path, stored_metadata | dict(metadata), stored_tensors | dict(tensors))
