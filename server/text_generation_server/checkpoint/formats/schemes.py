"""The widths and group sizes that a format's settings allow. Reading them needs no torch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config

ALL_INPUTS = -1
AWQ_BITS = 4
GPTQ_WIDTHS = (2, 3, 4, 8)

_WEIGHTS_ONLY = "absent: only weights may be quantized, so use a W4A16 or W8A16 copy of the model"


class Scheme(NamedTuple):
    bits: int
    group_size: int
    """Inputs per group, or `ALL_INPUTS`."""
    is_symmetric: bool = False
    is_scattered: bool = False
    """Whether the groups are known to need an index."""


def awq_schemes(settings: Config) -> list[Scheme]:
    early = "w_bit" in settings
    bits_key, size_key = ("w_bit", "q_group_size") if early else ("bits", "group_size")
    return [Scheme(_bits(settings, bits_key, (AWQ_BITS,)), _group_size(settings, size_key))]


def gptq_schemes(settings: Config) -> list[Scheme]:
    """The model's own, then those of the modules that `dynamic` overrides."""
    variants = [settings]
    if (dynamic := settings.section("dynamic")) is not None:
        # A pattern that starts with "-:" leaves its modules dense, which their tensors show.
        patterns = [pattern for pattern in dynamic.values if not pattern.startswith("-:")]
        for override in filter(None, map(dynamic.section, patterns)):
            variants.append(replace(override, values={**settings.values, **override.values}))
    schemes = (
        Scheme(
            _bits(each, "bits", GPTQ_WIDTHS),
            _group_size(each, "group_size"),
            is_symmetric=each.values.get("sym") is True,
        )
        for each in variants
    )
    return list(dict.fromkeys(schemes))


def compressed_tensors_schemes(settings: Config) -> list[Scheme]:
    """One for each of `config_groups`."""
    if "kv_cache_scheme" in settings:
        raise settings.invalid("kv_cache_scheme", _WEIGHTS_ONLY)
    if settings.values.get("transform_config"):
        raise settings.invalid("transform_config", "empty: rotated weights are not supported")
    sparsity = settings.section("sparsity_config")
    if sparsity is not None and sparsity.text("format", "dense") != "dense":
        raise sparsity.invalid("format", "dense: sparse storage is not supported")
    groups = settings.section("config_groups")
    if groups is None or not groups.values:
        raise settings.invalid("config_groups", "an object with a group of modules or more")
    return list(dict.fromkeys(_config_group(groups, name) for name in groups.values))


def _config_group(groups: Config, name: str) -> Scheme:
    group = groups.section(name)
    weights = group and group.section("weights")
    if group is None or weights is None:
        raise groups.invalid(name, "an object with `weights`")
    for key in ("input_activations", "output_activations"):
        if key in group:
            raise group.invalid(key, _WEIGHTS_ONLY)
    if group.text("format", "pack-quantized") != "pack-quantized":
        raise group.invalid("format", "pack-quantized")
    if weights.text("type", "int") != "int":
        raise weights.invalid("type", "int; use a W4A16 or W8A16 copy of the model")
    strategy = weights.text("strategy", "group")
    if strategy not in ("group", "channel"):
        raise weights.invalid("strategy", "group or channel")
    return Scheme(
        _bits(weights, "num_bits", (4, 8)),
        _group_size(weights, "group_size") if strategy == "group" else ALL_INPUTS,
        is_symmetric=weights.flag("symmetric", True),
        is_scattered=weights.values.get("actorder") in ("group", "dynamic", True),
    )


def _bits(settings: Config, key: str, widths: tuple[int, ...]) -> int:
    bits = settings.integer(key)
    if bits not in widths:
        raise settings.invalid(key, " or ".join(map(str, widths)))
    return bits


def _group_size(settings: Config, key: str) -> int:
    size = settings.integer(key)
    if size <= 0 and size != ALL_INPUTS:
        raise settings.invalid(key, "positive, or -1 for a single group")
    return size
