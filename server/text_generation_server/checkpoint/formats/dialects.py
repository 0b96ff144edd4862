"""FP8, W8A8, NVFP4 and MXFP4, as each tool names and scales them. Reading these needs no torch.

All store a matrix as [outputs, inputs] values with a scale for each block of them. A dialect
is a function from one tool's settings to the layouts that its modules may have.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from text_generation_server.checkpoint.formats.schemes import (
    PACK_QUANTIZED,
    ConfigGroup,
    config_groups,
    pack_quantized_schemes,
)

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

_ALL = 2**31
"""A block size that covers a whole axis."""
_INPUT_MULTIPLE = 32
"""The kernels take 8-bit values with a scale for whole blocks of this many inputs."""
_FLOAT_SCALES = ("F16", "BF16", "F32", "F8_E8M0")


class Block(NamedTuple):
    """The values that share a scale. Blocks at the matrix's edges may be partial."""

    outputs: int
    inputs: int


PER_TENSOR, PER_CHANNEL = Block(_ALL, _ALL), Block(1, _ALL)


@dataclass(frozen=True)
class Layout:
    """One way to store a module. Its tensors are named by their suffixes."""

    value_type: Literal["e4m3", "int8", "e2m1"]
    block: Block
    values: str = "weight"
    scale: str = "weight_scale"
    scale_dtypes: tuple[str, ...] = _FLOAT_SCALES
    """U8 stands for E8M0."""
    global_scale: str | None = None
    """NVFP4's one number for the whole matrix."""
    divides_by_global_scale: bool = False
    needs_zero_point: bool = False
    has_block_axis: bool = False
    """Whether the values are shaped [outputs, blocks, bytes]."""


_NVFP4 = Layout("e2m1", Block(1, 16), scale_dtypes=("F8_E4M3",))
_MXFP4 = Layout("e2m1", Block(1, 32), scale_dtypes=("U8", "F8_E8M0"))

_MODELOPT_NVFP4 = replace(_NVFP4, global_scale="weight_scale_2")
_MODELOPT = {
    "FP8": Layout("e4m3", PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Layout("e4m3", PER_CHANNEL),
    "FP8_PB_WO": Layout("e4m3", Block(128, 128)),
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
}
MODELOPT_WEIGHT_ONLY = ("FP8_PB_WO", "W4A16_NVFP4")

_COMPRESSED_FP4 = {
    "nvfp4-pack-quantized": replace(
        _NVFP4, global_scale="weight_global_scale", divides_by_global_scale=True
    ),
    "mxfp4-pack-quantized": _MXFP4,
}
# The formats that keep a value in each byte, and the types that those may have.
_COMPRESSED_BYTES = {
    "float-quantized": ("float",),
    "int-quantized": ("int",),
    "naive-quantized": ("int", "float"),
}
COMPRESSED_FORMATS = (PACK_QUANTIZED, *_COMPRESSED_BYTES, *_COMPRESSED_FP4)


def layouts(settings: Config) -> list[Layout]:
    """Refuses settings that `ScaledReader` cannot follow."""
    return list(dict.fromkeys(DIALECTS[settings.text("quant_method")](settings)))


def aliases(settings: Config) -> list[str]:
    """`--quantize fp8` accepts FP8 in any dialect."""
    return ["fp8"] if any(each.value_type == "e4m3" for each in layouts(settings)) else []


def _fp8(settings: Config) -> list[Layout]:
    """`weight_scale_inv` is the inverse of what the quantizer multiplied by, so it multiplies."""
    if "weight_block_size" not in settings:
        return [
            Layout("e4m3", block, scale=scale)
            for scale in ("weight_scale", "weight_scale_inv")
            for block in (PER_TENSOR, PER_CHANNEL)
        ]
    layout = Layout("e4m3", _block(settings, "weight_block_size"), scale="weight_scale_inv")
    if settings.text("scale_fmt", "float") == "ue8m0":
        return [replace(layout, scale_dtypes=(*_FLOAT_SCALES, "U8"))]
    return [layout]


def _fbgemm_fp8(settings: Config) -> list[Layout]:
    return [Layout("e4m3", PER_CHANNEL)]


def _mxfp4(settings: Config) -> list[Layout]:
    return [replace(_MXFP4, values="weight_blocks", scale="weight_scales", has_block_axis=True)]


def _modelopt(settings: Config) -> list[Layout]:
    return list(map(_modelopt_layout, modelopt_algorithms(settings)))


def modelopt_algorithms(settings: Config) -> list[Config]:
    """The objects that name a `quant_algo`: the settings, or in a mix one for each module."""
    if settings.text("quant_algo") != "MIXED_PRECISION":
        return [settings]
    layers = settings.section("quantized_layers")
    entries = list(filter(None, map(layers.section, layers.values))) if layers else []
    if not entries:
        raise settings.invalid("quantized_layers", "an object with each module's `quant_algo`")
    return entries


def _modelopt_layout(settings: Config) -> Layout:
    layout = _MODELOPT.get(settings.text("quant_algo"))
    if layout is None:
        expected = f"one of {', '.join(_MODELOPT)}; use another copy of the model"
        raise settings.invalid("quant_algo", expected)
    if layout.block in (PER_TENSOR, PER_CHANNEL):
        return layout
    _require_integer(settings, "group_size", layout.block.inputs)
    return layout


def _compressed_tensors(settings: Config) -> list[Layout]:
    """The layouts of all config groups but the `pack-quantized` ones, which are only checked."""
    pack_quantized_schemes(settings)
    groups = (group for group in config_groups(settings) if group.format != PACK_QUANTIZED)
    return list(map(_compressed_layout, groups))


def _compressed_layout(group: ConfigGroup) -> Layout:
    weights = group.weights
    if group.format not in COMPRESSED_FORMATS:
        raise group.settings.invalid("format", " or ".join(COMPRESSED_FORMATS))
    value_type, types = weights.text("type", "int"), _COMPRESSED_BYTES.get(group.format, ("float",))
    if value_type not in types:
        raise weights.invalid("type", f"{' or '.join(types)} in the format {group.format}")
    is_symmetric = weights.flag("symmetric", True)
    if value_type == "float" and not is_symmetric:
        raise weights.invalid("symmetric", "true for floats; use another copy of the model")
    if group.needs_g_idx:
        raise weights.invalid("actorder", f"weight in the format {group.format}; use another copy")
    if layout := _COMPRESSED_FP4.get(group.format):
        _require_integer(weights, "num_bits", 4)
        _require_integer(weights, "group_size", layout.block.inputs)
        return replace(layout, values="weight_packed")
    if value_type == "int":  # Narrower integers are stored one to a byte as well.
        weights.size("num_bits", maximum=8)
        return Layout("int8", _strategy_block(weights), needs_zero_point=not is_symmetric)
    _require_integer(weights, "num_bits", 8)
    return Layout("e4m3", _strategy_block(weights))


def _strategy_block(weights: Config) -> Block:
    match weights.text("strategy"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "block":
            return _block(weights, "block_structure")
        case "group":
            if (size := weights.size("group_size")) % _INPUT_MULTIPLE:
                raise weights.invalid("group_size", f"a multiple of {_INPUT_MULTIPLE}")
            return Block(1, size)
    raise weights.invalid("strategy", "tensor, channel, group or block")


def _block(settings: Config, key: str) -> Block:
    match settings.values.get(key):
        case [int(outputs), int(inputs)] if 0 < outputs < _ALL and 0 < inputs < _ALL:
            if inputs % _INPUT_MULTIPLE == 0:
                return Block(outputs, inputs)
    raise settings.invalid(
        key, f"two sizes, of which the second is a multiple of {_INPUT_MULTIPLE}"
    )


def _require_integer(settings: Config, key: str, expected: int) -> None:
    if settings.integer(key, expected) != expected:
        raise settings.invalid(key, f"{expected}; use another copy of the model")


DIALECTS = {
    "fp8": _fp8,
    "fbgemm-fp8": _fbgemm_fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
