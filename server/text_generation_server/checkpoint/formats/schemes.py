"""The widths and group sizes that a format's settings allow. Reading them needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

ALL_INPUTS = -1
AWQ_BITS = 4
GPTQ_WIDTHS = (2, 3, 4, 8)
FLOAT_DTYPES = tuple(
    f"{prefix}{name}" for prefix in ("torch.", "") for name in ("float16", "bfloat16", "float32")
)

# These are compressed-tensors' words.
PACK_QUANTIZED, MIXED_PRECISION = "pack-quantized", "mixed-precision"
ACTIVATION_KEYS = ("input_activations", "output_activations")

_DENSE_BITS = (16, 32)


@dataclass(frozen=True)
class Grouping:
    size: int
    """Inputs per group, or `ALL_INPUTS`. The last group may be short."""

    def rows(self, in_features: int) -> int:
        """The inputs in a full group."""
        return in_features if self.size == ALL_INPUTS else min(self.size, in_features)

    def count(self, in_features: int) -> int:
        return -(-in_features // self.rows(in_features))


class Scheme(NamedTuple):
    bits: int
    grouping: Grouping
    is_symmetric: bool = False
    needs_g_idx: bool = False
    """Whether the settings ask for act-order, so that a tensor must give each input's group."""


def awq_schemes(settings: Config) -> list[Scheme]:
    # Of all values of `backend`, only this one changes the layout of the tensors.
    if str(settings.values.get("backend")).lower() == "llm-awq":
        raise settings.invalid("backend", "autoawq; use a copy of the model in a plain awq layout")

    def scheme(each: Config) -> Scheme:
        early = "w_bit" in each and "bits" not in each
        bits_key, size_key = ("w_bit", "q_group_size") if early else ("bits", "group_size")
        # Without `zero_point` the zeros are stored all the same, in the middle of the range.
        is_symmetric = not each.flag("zero_point", True)
        return Scheme(_bits(each, bits_key, (AWQ_BITS,)), _grouping(each, size_key), is_symmetric)

    return list(dict.fromkeys(map(scheme, _with_overrides(settings))))


def gptq_schemes(settings: Config) -> list[Scheme]:
    schemes = (
        Scheme(
            _bits(each, "bits", GPTQ_WIDTHS),
            _grouping(each, "group_size"),
            is_symmetric=each.values.get("sym") is True,
        )
        for each in _with_overrides(settings)
    )
    return list(dict.fromkeys(schemes))


def _with_overrides(settings: Config) -> list[Config]:
    """The model's settings, then those of modules in `dynamic` or AutoRound's `extra_config`."""
    variants = [settings]
    for table in filter(None, map(settings.section, ("dynamic", "extra_config"))):
        # A pattern that starts with "-:" leaves its modules dense, which their tensors show.
        patterns = [pattern for pattern in table.values if not pattern.startswith("-:")]
        for override in filter(None, map(table.section, patterns)):
            if override.values.get("bits") not in _DENSE_BITS:
                variants.append(override.with_fallback(settings))
    for each in variants:
        if each.text("data_type", "int") not in ("int", "int_sym", "int_asym"):
            raise each.invalid("data_type", "int; use a W4A16 or W8A16 copy of the model")
    return variants


class ConfigGroup(NamedTuple):
    """An entry of compressed-tensors' `config_groups`."""

    settings: Config
    weights: Config
    format: str

    @property
    def needs_g_idx(self) -> bool:
        return self.weights.values.get("actorder") in ("group", "dynamic", True)


def config_groups(settings: Config) -> list[ConfigGroup]:
    """The groups that quantize weights. One for attention quantizes only activations."""
    table, groups = settings.section("config_groups"), []
    shared = settings.text("format", PACK_QUANTIZED).lower()
    default = PACK_QUANTIZED if shared == MIXED_PRECISION else shared
    if table is not None:
        for name in table.values:
            group = table.section(name)
            if group and (weights := group.section("weights")):
                groups.append(ConfigGroup(group, weights, group.text("format", default)))
            elif not (group and any(key in group for key in ACTIVATION_KEYS)):
                raise table.invalid(name, "an object with `weights`")
    if not groups:
        raise settings.invalid("config_groups", "an object with a group of modules or more")
    return groups


def pack_quantized_schemes(settings: Config) -> list[Scheme]:
    groups = (group for group in config_groups(settings) if group.format == PACK_QUANTIZED)
    return list(dict.fromkeys(map(_pack_quantized_scheme, groups)))


def _pack_quantized_scheme(group: ConfigGroup) -> Scheme:
    weights = group.weights
    if weights.text("scale_dtype", "float32") not in FLOAT_DTYPES:
        raise weights.invalid("scale_dtype", "a float of 16 or 32 bits; use a W4A16 or W8A16 copy")
    if weights.text("type", "int") != "int":
        raise weights.invalid("type", "int; use a W4A16 or W8A16 copy of the model")
    strategy = weights.text("strategy", "group")
    if strategy not in ("group", "channel"):
        raise weights.invalid("strategy", "group or channel")
    return Scheme(
        _bits(weights, "num_bits", (4, 8)),
        _grouping(weights, "group_size") if strategy == "group" else Grouping(ALL_INPUTS),
        is_symmetric=weights.flag("symmetric", True),
        needs_g_idx=group.needs_g_idx,
    )


def bitsandbytes_type(settings: Config) -> str:
    """nf4 or fp4. Everything else that a reader needs is stored with each module."""
    if settings.flag("load_in_8bit", False):
        raise settings.invalid(
            "load_in_8bit",
            "false: only 4-bit bitsandbytes checkpoints are read, so serve the dense original "
            "with --quantize bitsandbytes",
        )
    kind = settings.text("bnb_4bit_quant_type", "fp4")
    if kind not in ("nf4", "fp4"):
        raise settings.invalid("bnb_4bit_quant_type", "nf4 or fp4")
    return kind


def _bits(settings: Config, key: str, widths: tuple[int, ...]) -> int:
    bits = settings.integer(key)
    if bits not in widths:
        raise settings.invalid(key, " or ".join(map(str, widths)))
    return bits


def _grouping(settings: Config, key: str) -> Grouping:
    size = settings.integer(key)
    if size <= 0 and size != ALL_INPUTS:
        raise settings.invalid(key, "positive, or -1 for a single group")
    return Grouping(size)
