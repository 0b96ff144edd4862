"""The registry of quantized formats. A format is one row here and one module beside this file.

The rows need no torch, so that a checkpoint can be refused before its weights are downloaded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from text_generation_server.checkpoint.formats import dialects, exl3_layouts, float_keys
from text_generation_server.checkpoint.formats.keys import (
    COMPRESSED_TENSORS,
    EXL2,
    EXL3,
    GPTQ_AND_AWQ,
    KeyRules,
)
from text_generation_server.checkpoint.formats.schemes import (
    MIXED_PRECISION,
    awq_schemes,
    bitsandbytes_type,
    gptq_schemes,
)

if TYPE_CHECKING:
    from torch import Tensor

    from text_generation_server.checkpoint.config import Config
    from text_generation_server.checkpoint.matrix_header import MatrixHeader
    from text_generation_server.checkpoint.slicing import WeightSlice
    from text_generation_server.checkpoint.tensors import TensorFiles
    from text_generation_server.weights import Weight


class Reader(Protocol):
    """Translates a format's tensors, keeping every integer, scale and zero as stored."""

    row_alignment: int
    """That of the encoding which `matrix` returns."""

    def __init__(self, tensors: TensorFiles, settings: Config) -> None: ...

    def input_order(self, module: str, in_features: int) -> Tensor | None:
        """The whole matrix's `permutation`, without reading its values."""

    def header(self, module: str, in_features: int, out_features: int) -> MatrixHeader:
        """Checks the type and shape of each tensor, and reads only the groups and permutation."""

    def matrix(
        self, module: str, in_features: int, out_features: int, region: WeightSlice
    ) -> Weight: ...


@dataclass(frozen=True)
class Format:
    name: str
    """As in `quant_method` and `--quantize`."""
    reader: str
    """The `Reader`, as `module:Class` in this package."""
    suffixes: tuple[str, ...]
    """The tensors that show a module to be quantized."""
    keys: KeyRules
    """The keys that its settings may have."""
    marker_count: int = 1
    """How many of the first `suffixes` identify the format. Every quantized module has one."""
    keeps_weight: bool = False
    """Whether a quantized module's values may be named `weight`, as a dense module's are."""
    describes_activations: bool = False
    """Whether it may also say how to quantize activations, which `activations.py` leaves out."""
    aliases: Callable[[Config], list[str]] | None = None
    """The other values of `--quantize` that a checkpoint with these settings satisfies."""
    needs_settings: bool = True
    """False if the tensors describe themselves, and their names identify the format."""
    has_extras: bool = False
    """Whether the format lets writers add tensors of their own, which readers are to ignore."""
    surplus_suffixes: tuple[str, ...] = ()
    """The endings of tensors that its tools leave behind, and that no reader needs."""
    rescales_activations: bool = False
    """Whether its quantizers fold scales into the norms, which changes the inputs of adapters."""
    quantizes_embeddings: bool = False
    """Whether its reader also reads embedding tables, as matrices with a column for each token."""
    padding: int = 1
    """Its biases and dense projections may have each size rounded up to a multiple of this."""
    settings_file: str | None = None
    """The file in which older tools put what is now `quantization_config`."""
    settings_section: str | None = None
    """An earlier name of `quantization_config` in `config.json`."""
    settings_key: str | None = None
    """A key that identifies its settings, in which older tools wrote no `quant_method`."""
    settings_tensors: Mapping[str, str] = field(default_factory=dict)
    """Settings that may be stored as scalar tensors instead."""
    layout_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Settings that select a layout, with the values that the reader knows, in lower case."""
    check_settings: Callable[[Config], object] | None = None
    """Raises for other settings that the reader cannot follow."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(f".{suffix}" for suffix in self.suffixes[: self.marker_count])

    def open(self, tensors: TensorFiles, settings: Config) -> Reader:
        reader: type[Reader] = resolve_name(f"{__name__}.{self.reader}")
        return reader(tensors, settings)


_dialect = partial(
    Format,
    reader="scaled:ScaledReader",
    suffixes=("weight_scale",),
    keeps_weight=True,
    describes_activations=True,
    aliases=dialects.aliases,
    check_settings=dialects.layouts,
)
"""Makes the row of a format in `dialects.py`."""

FORMATS = (
    Format(
        name="exl2",
        reader="exl2:Exl2Reader",
        suffixes=("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm"),
        keys=EXL2,
        needs_settings=False,
        has_extras=True,
        surplus_suffixes=(".q_perm",),  # The inverse of `q_invperm`.
    ),
    Format(
        name="gptq",
        reader="gptq:GptqReader",
        suffixes=("qweight", "qzeros", "scales"),
        keys=GPTQ_AND_AWQ,
        # TGI's quantizer stores its settings as tensors, which those in the JSON files override.
        surplus_suffixes=("gptq_bits", "gptq_groupsize", "gptq_sym"),
        settings_file="quantize_config.json",
        settings_tensors={"bits": "gptq_bits", "group_size": "gptq_groupsize"},
        layout_keys={
            "checkpoint_format": ("gptq", "gptq_v2"),
            "format": ("gptq", "gptq_v2"),
            "method": ("gptq",),
            "is_marlin_format": ("false",),
            "pack_dtype": ("int32",),
        },
        check_settings=gptq_schemes,
    ),
    Format(
        name="awq",
        reader="awq:AwqReader",
        suffixes=("qweight", "qzeros", "scales"),
        keys=GPTQ_AND_AWQ,
        rescales_activations=True,
        settings_file="quant_config.json",
        layout_keys={
            "version": ("gemm", "gemv"),
            "format": ("gemm", "gemv"),
            "checkpoint_format": ("gemm", "gemv"),
            "method": ("awq",),
            "pack_dtype": ("int32",),
        },
        check_settings=awq_schemes,
    ),
    _dialect(
        name="compressed-tensors",
        reader="compressed_tensors:CompressedTensorsReader",
        suffixes=("weight_scale", "weight_packed"),
        keys=COMPRESSED_TENSORS,
        settings_section="compression_config",
        layout_keys={"format": (*dialects.COMPRESSED_FORMATS, MIXED_PRECISION)},
    ),
    _dialect(
        name="fp8",
        suffixes=("weight_scale_inv", "weight_scale"),
        marker_count=2,
        keys=float_keys.FP8,
        layout_keys={"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8",)},
    ),
    _dialect(name="fbgemm-fp8", keys=float_keys.FBGEMM_FP8),
    _dialect(
        name="modelopt",
        keys=float_keys.MODELOPT,
        settings_file="hf_quant_config.json",
        settings_key="quant_algo",
    ),
    _dialect(
        name="mxfp4",
        suffixes=("weight_blocks", "weight_scales"),
        keys=float_keys.MXFP4,
        keeps_weight=False,
    ),
    Format(
        name="bitsandbytes",
        reader="bitsandbytes:BitsandbytesReader",
        suffixes=("weight.absmax", "weight.quant_map"),
        keys=float_keys.BITSANDBYTES,
        keeps_weight=True,
        aliases=lambda settings: [f"bitsandbytes-{bitsandbytes_type(settings)}"],
        settings_key="load_in_4bit",
        check_settings=bitsandbytes_type,
    ),
    Format(
        name="exl3",
        reader="exl3:Exl3Reader",
        suffixes=("trellis",),
        keys=EXL3,
        needs_settings=False,
        padding=128,
        layout_keys={"codebook": ("3inst", "mcg", "mul1")},
        check_settings=exl3_layouts.check_listed_tensors,
    ),
    Format(
        name="gguf",
        reader="gguf:GgufReader",
        suffixes=("gguf_blocks",),
        keys=KeyRules(frozenset({"quant_method"})),
        needs_settings=False,
        quantizes_embeddings=True,
    ),
)

LOAD_METHODS = ("eetq", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4", "fp8")
"""The values of `--quantize` that quantize a dense checkpoint while it loads: see `on_load.py`."""

# Where settings may be, in order of precedence, and the format that is implied if they name none.
SETTINGS_SECTIONS: dict[str, str | None] = {
    "quantization_config": None,
    **{row.settings_section: row.name for row in FORMATS if row.settings_section},
}
SETTINGS_FILES: dict[str, str | None] = {
    **{row.settings_file: row.name for row in FORMATS if row.settings_file},
    "quantization_config.json": None,
}
