"""Recognizes formats that have no reader and no `quant_method`, so that a refusal can name them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config
    from text_generation_server.checkpoint.tensors import TensorFiles

MARKER_FILES = {"quanto_qmap.json": "Quanto"}

# Each entry is a section of config.json, and a key in it that only one format writes.
_MARKER_KEYS = {
    ("quantization", "quant_algo"): "ModelOpt for TensorRT-LLM",
    ("quantization", "bits"): "MLX",
    ("quantization_config", "load_in_8bit"): "8-bit bitsandbytes",
    ("quip_params", "codebook"): "QuIP#",
}
_MARKER_SUFFIXES = {
    "biases": "MLX",
    "SCB": "8-bit bitsandbytes",
    "codebooks": "AQLM",
    "W_q": "HQQ",
    "_data": "Quanto",
    "B": "Marlin",
}


class Unsupported(NamedTuple):
    name: str
    evidence: str
    """The file, key or tensor that reveals the format."""


def in_settings(directory: Path, config: Config) -> Unsupported | None:
    for file, name in MARKER_FILES.items():
        if (directory / file).is_file():
            return Unsupported(name, str(directory / file))
    for (section, key), name in _MARKER_KEYS.items():
        values = config.values.get(section)
        if isinstance(values, dict) and values.get(key):
            return Unsupported(name, f"`{section}` of {config.origin}")
    return None


def in_tensors(tensors: TensorFiles) -> Unsupported | None:
    """Recognizes weights whose settings were lost, or were never written."""
    headers = [tensors.header(name) for name in tensors]
    for header in headers:
        if name := _MARKER_SUFFIXES.get(header.stored_name.rpartition(".")[2]):
            return Unsupported(name, f"{header.stored_name} in {header.path}")
    for header in headers:
        is_matrix = header.stored_name.endswith(".weight") and len(header.shape) == 2
        if is_matrix and header.dtype.startswith(("F8", "F4", "I", "U")):
            name = f"{header.dtype} weights that have no known scales"
            return Unsupported(name, f"{header.stored_name} in {header.path}")
    return None
