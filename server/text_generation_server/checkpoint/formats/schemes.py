"""The widths and group sizes that a format's settings allow. Reading them needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

ALL_INPUTS = -1
AWQ_BITS = 4
GPTQ_WIDTHS = (2, 3, 4, 8)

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


def compressed_tensors_schemes(settings: Config) -> list[Scheme]:
    """One scheme for each entry of `config_groups`."""
    groups = settings.section("config_groups")
    if groups is None or not groups.values:
        raise settings.invalid("config_groups", "an object with a group of modules or more")
    return list(dict.fromkeys(_config_group(groups, name) for name in groups.values))


def _config_group(groups: Config, name: str) -> Scheme:
    group = groups.section(name)
    weights = group and group.section("weights")
    if group is None or weights is None:
        raise groups.invalid(name, "an object with `weights`")
    if group.text("format", "pack-quantized") != "pack-quantized":
        raise group.invalid("format", "pack-quantized")
    if weights.text("type", "int") != "int":
        raise weights.invalid("type", "int; use a W4A16 or W8A16 copy of the model")
    strategy = weights.text("strategy", "group")
    if strategy not in ("group", "channel"):
        raise weights.invalid("strategy", "group or channel")
    return Scheme(
        _bits(weights, "num_bits", (4, 8)),
        _grouping(weights, "group_size") if strategy == "group" else Grouping(ALL_INPUTS),
        is_symmetric=weights.flag("symmetric", True),
        needs_g_idx=weights.values.get("actorder") in ("group", "dynamic", True),
    )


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
