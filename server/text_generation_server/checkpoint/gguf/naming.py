"""Gives a GGUF file's tensors their names in transformers, and undoes the converter's changes.

Blocks run along a matrix's inputs, so choosing and reordering its rows changes no value.
"""

import math
import re
from collections.abc import Sequence
from functools import cache

from text_generation_server.checkpoint.gguf import rope, types
from text_generation_server.checkpoint.gguf.architectures import QKV, Architecture
from text_generation_server.checkpoint.gguf.settings import Settings
from text_generation_server.checkpoint.model_keys import SPLIT_KV_B
from text_generation_server.checkpoint.storage.base import ExpertPart, Header
from text_generation_server.checkpoint.storage.views import View
from text_generation_server.utils.errors import UserError

BLOCKS, SCALE = "gguf_blocks", "gguf_scale"
"""The endings of a quantized matrix, and of the number that multiplies all of it."""

CALIBRATION_SCALES = (".input_scale", ".k_scale", ".v_scale")
"""These are for quantizing activations and the KV cache, and say nothing about the weights."""

_NAME = re.compile(
    r"(blk\.(?P<layer>\d{1,4})\.)?(?P<module>((shortconv|nextn)\.)?[a-z][a-z0-9_]*)"
    r"(\.(?P<expert>\d{1,4}))?\.(?P<kind>weight|bias|scale)"
)
_IN_LAYER = re.compile(r"blk\.(?P<layer>\d{1,4})\.(?P<rest>.+)")
# The modules that a stack holds for each expert, one after the other.
_STACKS = {
    "ffn_gate_exps": ("gate_proj",),
    "ffn_up_exps": ("up_proj",),
    "ffn_down_exps": ("down_proj",),
    "ffn_gate_up_exps": ("gate_proj", "up_proj"),
}
_BY_HEAD = ("attn_k_b", "attn_v_b")
"""These stack a matrix for each head, and are read as one that has all their outputs."""

Part = tuple[str, Sequence[int]]
"""A module's name, and the stored rows that are its outputs."""


def translate(settings: Settings, header: Header) -> list[tuple[str, Header]]:
    """The tensors that a stored one holds, each with the view that reads it."""
    if _is_left_out(settings, header.stored_name):
        return []
    if name := _whole_name(settings.architecture, header.stored_name):
        return [(name, header._replace(view=View(range(math.prod(header.shape[:1])))))]
    match = _NAME.fullmatch(header.stored_name)
    if match is None:
        raise _unknown(settings, header)
    architecture, kind = settings.architecture, match["kind"]
    if kind == "bias" and match["layer"] and match["module"] in _STACKS:
        return _expert_biases(settings, match, header)
    is_dense = types.BY_NAME[header.dtype].is_dense
    is_matrix = len(header.shape) > 1
    most_axes = 3 if match["module"] in (*_STACKS, *_BY_HEAD) else 2
    if len(header.shape) > most_axes or not (is_dense or is_matrix):
        raise misshapen(header, "the shape of a vector or a matrix")
    suffix = {"weight": "weight" if is_dense else BLOCKS, "scale": SCALE}.get(kind, kind)
    is_transposed = architecture.transposes and is_matrix and is_dense and bool(match["layer"])
    shift = -architecture.norm_shift if header.stored_name.endswith("norm.weight") else 0

    def viewed(rows: Sequence[int]) -> Header:
        shape = (len(rows), header.shape[-1]) if is_matrix else (len(rows),)
        view = View(rows, is_transposed, shift)
        return header._replace(shape=shape[::-1] if is_transposed else shape, view=view)

    parts = _parts(settings, match, header)
    return [(f"{module}.{suffix}", viewed(rows)) for module, rows in parts]


def _is_left_out(settings: Settings, stored: str) -> bool:
    if stored in rope.FACTOR_TENSORS or stored.endswith(CALIBRATION_SCALES):
        return True
    # Some files have both its halves and the whole.
    return stored.endswith(".attn_kv_b.weight") and bool(settings.config.get(SPLIT_KV_B))


def _whole_name(architecture: Architecture, stored: str) -> str | None:
    match = _IN_LAYER.fullmatch(stored)
    if match is None or match["rest"] not in architecture.layer_tensors:
        return None
    return f"{architecture.layers}.{match['layer']}.{architecture.layer_tensors[match['rest']]}"


def _parts(settings: Settings, match: re.Match[str], header: Header) -> list[Part]:
    architecture, module = settings.architecture, match["module"]
    rows = range(math.prod(header.shape[:-1]) if len(header.shape) > 1 else header.shape[0])
    if match["layer"] is None:
        if module not in architecture.modules or match["expert"]:
            raise _unknown(settings, header)
        return [(architecture.modules[module], rows)]
    names, is_scale = architecture.layer_modules, match["kind"] == "scale"
    parts: list[Part]
    if module in _STACKS and settings.sizes.experts:
        parts = _experts(settings.sizes.experts, _STACKS[module], header, is_scale)
    elif match["expert"] and f"{module}_exps" in _STACKS:  # Early Mixtral files do not stack.
        parts = [(f"mlp.experts.{match['expert']}.{_STACKS[f'{module}_exps'][0]}", rows)]
    elif match["expert"] or module not in (*names, "attn_qkv"):
        raise _unknown(settings, header)
    elif module in (*QKV, "attn_qkv"):
        layer = settings._replace(sizes=settings.sizes.of_layer(int(match["layer"])))
        parts = _attention(layer, module, rows, header, is_scale)
    else:
        parts = [(names[module], rows)]
    return [(f"{architecture.layers}.{match['layer']}.{name}", own) for name, own in parts]


def _experts(count: int, modules: Sequence[str], header: Header, is_scale: bool) -> list[Part]:
    """A stack is [experts, outputs, inputs], and has a scale for each expert."""
    names = [[f"mlp.experts.{expert}.{module}" for module in modules] for expert in range(count)]
    if is_scale:
        if header.shape != (count,):
            raise misshapen(header, f"[{count}]")
        return [(name, range(each, each + 1)) for each in range(count) for name in names[each]]
    if len(header.shape) != 3 or header.shape[0] != count or header.shape[1] % len(modules):
        raise misshapen(header, f"that of a stack of {count} experts")
    size = header.shape[1] // len(modules)
    flat = (name for own in names for name in own)
    return [(name, range(index * size, (index + 1) * size)) for index, name in enumerate(flat)]


def _expert_biases(
    settings: Settings, match: re.Match[str], header: Header
) -> list[tuple[str, Header]]:
    """A stack of biases is [experts, outputs]."""
    count, (module, *others) = settings.sizes.experts, _STACKS[match["module"]]
    if others or not count:
        raise _unknown(settings, header)
    if len(header.shape) != 2 or header.shape[0] != count:
        raise misshapen(header, f"that of the biases of {count} experts")
    experts = f"{settings.architecture.layers}.{match['layer']}.mlp.experts"
    one, outputs = header._replace(shape=header.shape[1:]), range(header.shape[1])
    return [
        (f"{experts}.{number}.{module}.bias", one._replace(expert=ExpertPart(number, outputs)))
        for number in range(count)
    ]


def _attention(
    settings: Settings, module: str, rows: range, header: Header, is_scale: bool
) -> list[Part]:
    """Q, K and V are split unless transformers keeps them in one module too."""
    architecture, sizes = settings.architecture, settings.sizes
    names, held = architecture.layer_modules, QKV if module == "attn_qkv" else (module,)
    if is_scale:
        return [(names[each], rows) for each in ((module,) if module in names else held)]
    widths = [
        (sizes.heads if each == "attn_q" else sizes.kv_heads) * sizes.head_size for each in held
    ]
    if len(rows) != sum(widths):
        raise misshapen(header, f"that of {sum(widths)} outputs")
    if module == "attn_qkv" and module in names:
        by_head = _by_head(len(rows), sizes.head_size) if architecture.separates_qkv else rows
        return [(names[module], by_head)]
    parts: list[Part] = []
    for each, width in zip(held, widths, strict=True):
        own, rows = rows[:width], rows[width:]
        is_paired = architecture.pairs_rotated_rows and each != "attn_v"
        parts.append((names[each], _unpaired(own, sizes.head_size) if is_paired else own))
    return parts


@cache
def _unpaired(rows: range, head_size: int) -> Sequence[int]:
    """Each head's even rows, then its odd ones."""
    heads = (rows[start : start + head_size] for start in range(0, len(rows), head_size))
    return tuple(row for head in heads for row in (*head[::2], *head[1::2]))


@cache
def _by_head(count: int, head_size: int) -> Sequence[int]:
    """The query, key and value of each head in turn, from all of Q, then K, then V."""
    width = count // 3
    starts = (head + part * width for head in range(0, width, head_size) for part in range(3))
    return tuple(row for start in starts for row in range(start, min(start + head_size, count)))


def _unknown(settings: Settings, header: Header) -> UserError:
    return UserError(
        f"{header.path} has the tensor {header.stored_name}, which a "
        f"{settings.architecture.model_type} model does not use; use another conversion"
    )


def misshapen(header: Header, expected: str) -> UserError:
    return UserError(
        f"Tensor {header.stored_name} in {header.path} has shape {list(header.shape)}, "
        f"not {expected}; the file is damaged, so fetch it again"
    )
