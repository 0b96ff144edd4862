"""What `naming.py` does, for the tensors that only models with recurrent layers have.

In transformers, a delta net's value heads are grouped by the key head that they share. For Qwen3.5
the converter tiles them: the first of every group, then the second, and so on. Where value heads
are a matrix's outputs, reading its rows in another order undoes that. Where they are its inputs, a
quantized matrix stays as it is and gets a permutation, since a super-block may span two heads.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from text_generation_server.checkpoint.gguf import naming, types
from text_generation_server.checkpoint.gguf.settings import Settings
from text_generation_server.checkpoint.model_keys import SEPARATE_PROJECTIONS
from text_generation_server.checkpoint.storage import Header
from text_generation_server.checkpoint.storage.views import View

if TYPE_CHECKING:
    from torch import Tensor

Named = list[tuple[str, Header]]

_IN_LAYER = re.compile(r"blk\.(?P<layer>\d{1,4})\.(?P<module>.+?)(\.(?P<kind>weight|bias|scale))?")


class _Order(NamedTuple):
    """Where the file has each of these, in transformers' order."""

    channels: Sequence[int]
    """The elements of q, k and v."""
    values: Sequence[int]
    """The elements of v."""
    heads: Sequence[int]
    """The value heads."""


def translate(settings: Settings, header: Header) -> Named:
    """The tensors that a stored one holds, each with the view that reads it."""
    match = _IN_LAYER.fullmatch(header.stored_name)
    if match is None:
        return naming.translate(settings, header)
    layer, layer_types = int(match["layer"]), settings.config["layer_types"]
    found = _of_any_layer(settings, match["module"], match["kind"], header)
    if not found and layer < len(layer_types) and layer_types[layer] == "linear_attention":
        found = _of_delta_net(settings, match["module"], match["kind"], header)
    named = [(f"{settings.architecture.layers}.{layer}.{name}", own) for name, own in found]
    return named or naming.translate(settings, header)


def _of_any_layer(settings: Settings, module: str, kind: str | None, header: Header) -> Named:
    """llama.cpp drops the axes of length 1 from these."""
    hidden = settings.sizes.hidden
    if (module, kind) == ("shortconv.conv", "weight"):
        return [("conv.conv.weight", _conv_kernel(header, range(hidden)))]
    if (module, kind, header.shape) == ("ffn_gate_inp_shexp", "weight", (hidden,)):
        view = View(range(hidden), transform=lambda row: row[None])
        return [("mlp.shared_expert_gate.weight", _dense(header, (1, hidden), view))]
    return []


def _of_delta_net(settings: Settings, module: str, kind: str | None, header: Header) -> Named:
    order = _order(settings)
    found: Named = []
    if (module, kind) == ("ssm_a", None):
        view = View(order.heads, transform=lambda rate: (-rate.float()).log())
        found = [("A_log", _dense(header, (len(order.heads),), view))]
    elif (module, kind) == ("ssm_dt", "bias"):
        found = [("dt_bias", _dense(header, (len(order.heads),), View(order.heads)))]
    elif (module, kind) == ("ssm_norm", "weight"):  # This is the one norm that is not shifted.
        size = settings.config["linear_value_head_dim"]
        found = [("norm.weight", _dense(header, (size,), View(range(size))))]
    elif (module, kind) == ("ssm_conv1d", "weight"):
        found = [("conv1d.weight", _conv_kernel(header, order.channels))]
    elif kind == "scale" and header.shape == (1,):
        scale = header._replace(view=View(range(1)))
        found = [(f"{name}.{naming.SCALE}", scale) for name in _matrices(settings, module, order)]
    elif kind == "weight" and (matrices := _matrices(settings, module, order)):
        rows = sum(map(len, matrices.values()))
        if len(header.shape) != 2 or header.shape[0] != rows:
            raise naming.misshapen(header, f"that of {rows} outputs")
        inputs = order.values if module == "ssm_out" else range(header.shape[1])
        found = [_matrix(name, header, own, inputs) for name, own in matrices.items()]
    return [(f"linear_attn.{name}", own) for name, own in found]


def _matrices(settings: Settings, module: str, order: _Order) -> dict[str, Sequence[int]]:
    """The projections that a stored matrix holds, each with its rows there."""
    channels, values, heads = order
    match module:
        case "attn_qkv":
            return {"in_proj_qkv": channels}
        case "attn_gate":
            return {"in_proj_z": values}
        case "attn_qkv_gate":
            return {"in_proj_qkv": channels, "in_proj_z": _after(len(channels), values)}
        case "ssm_in":
            return {"in_proj_qkvz": range(len(channels) + len(values))}
        case "ssm_beta":
            return {"in_proj_b": heads}
        case "ssm_alpha":
            return {"in_proj_a": heads}
        case "ssm_beta_alpha":
            return {"in_proj_b": heads, "in_proj_a": _after(len(heads), heads)}
        case "ssm_ba" if settings.config.get(SEPARATE_PROJECTIONS):
            group = len(heads) // settings.config["linear_num_key_heads"]
            b = [head + head // group * group for head in heads]
            return {"in_proj_b": b, "in_proj_a": _after(group, b)}
        case "ssm_ba":
            return {"in_proj_ba": range(2 * len(heads))}
        case "ssm_out":
            return {"out_proj": range(settings.sizes.hidden)}
    return {}


def _matrix(
    module: str, header: Header, rows: Sequence[int], inputs: Sequence[int]
) -> tuple[str, Header]:
    """`inputs` has the stored column for each of transformers'."""
    if header.shape[1] != len(inputs):
        raise naming.misshapen(header, f"that of {len(inputs)} inputs")
    is_dense, view = types.BY_NAME[header.dtype].is_dense, View(rows)

    def in_order(matrix: Tensor) -> Tensor:
        return matrix[:, list(inputs)]

    if not isinstance(inputs, range):
        view = View(rows, transform=in_order) if is_dense else View(rows, stored_columns=inputs)
    name = f"{module}.{'weight' if is_dense else naming.BLOCKS}"
    return name, header._replace(shape=(len(rows), len(inputs)), view=view)


def _conv_kernel(header: Header, channels: Sequence[int]) -> Header:
    view = View(channels, transform=lambda kernel: kernel[:, None])
    return _dense(header, (len(channels), 1, math.prod(header.shape[1:])), view)


def _dense(header: Header, shape: tuple[int, ...], view: View) -> Header:
    stored = (len(view.rows), *shape[2:])
    if header.shape != stored or not types.BY_NAME[header.dtype].is_dense:
        raise naming.misshapen(header, f"{list(stored)}, in floating point")
    return header._replace(shape=shape, view=view)


def _order(settings: Settings) -> _Order:
    config = settings.config
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, size = 2 * key_heads * config["linear_key_head_dim"], config["linear_value_head_dim"]
    if heads == key_heads or settings.architecture.model_type == "qwen3_next":
        return _Order(range(keys + heads * size), range(heads * size), range(heads))
    return _tiled(key_heads, heads, keys, size)


@cache
def _tiled(key_heads: int, heads: int, keys: int, size: int) -> _Order:
    places = [place for group in range(key_heads) for place in range(group, heads, key_heads)]
    values = [place * size + offset for place in places for offset in range(size)]
    return _Order([*range(keys), *_after(keys, values)], values, places)


def _after(count: int, rows: Sequence[int]) -> Sequence[int]:
    """The same rows, where `count` others come before them."""
    if isinstance(rows, range):
        return range(rows.start + count, rows.stop + count)
    return [row + count for row in rows]
