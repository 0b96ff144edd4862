"""Works out a checkpoint's format from its settings and its tensors' names."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats import (
    FORMATS,
    SETTINGS_FILES,
    Format,
    auto_round,
    unsupported,
)
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.utils.errors import UserError

_BY_NAME = {row.name: row for row in FORMATS}
_SUPPORTED = ", ".join(_BY_NAME)


class Quantization(NamedTuple):
    format: Format
    settings: Config
    warnings: tuple[str, ...] = ()
    """About the settings that are ignored."""


class _Source(NamedTuple):
    """One place that holds quantization settings."""

    method: str | None
    settings: Config


def check_request(requested: str | None) -> None:
    if requested is not None and requested not in _BY_NAME:
        raise UserError(f"--quantize {requested} is not supported; the formats are {_SUPPORTED}")


def declared_quantization(
    directory: Path, config: Config, requested: str | None
) -> Quantization | None:
    """What the JSON files say, the first that names a format winning. This needs no weights."""
    sources = list(_sources(directory, config))
    if first := next((source for source in sources if source.method), None):
        return _accept(first, requested, [source for source in sources if source is not first])
    if other := unsupported.in_settings(directory, config):
        raise _unsupported(*other)
    if sources:
        raise sources[0].settings.invalid("quant_method", f"one of {_SUPPORTED}")
    return None


def _sources(directory: Path, config: Config) -> Iterator[_Source]:
    places = [
        (config.section("quantization_config"), None),
        (config.section("compression_config"), "compressed-tensors"),
        *(
            (Config.read(directory / name), implied)
            for name, implied in SETTINGS_FILES.items()
            if (directory / name).is_file()
        ),
    ]
    for settings, implied in places:
        if settings is not None and settings.values:
            method = settings.text("quant_method", settings.text("method", implied or ""))
            yield _Source(method.lower().replace("_", "-") or None, settings)


def detect(
    declared: Quantization | None, tensors: TensorFiles, requested: str | None
) -> Quantization | None:
    """The format that the weights are in. None means that they are dense."""
    suffixes = {name.rpartition(".")[2] for name in tensors}
    candidates = [row for row in FORMATS if row.parts[0] in suffixes]
    if not candidates and (other := unsupported.in_tensors(tensors)):
        raise _unsupported(*other)
    if declared is not None:
        if declared.format not in candidates:
            raise UserError(
                f"{declared.settings.origin} says {declared.format.name}, but no tensor's name "
                f"ends in .{declared.format.parts[0]}; correct or remove those settings"
            )
        return declared
    if candidates:
        return _undeclared(candidates, tensors, requested)
    if requested is not None:
        raise UserError(
            f"--quantize {requested} contradicts the checkpoint, which is not quantized; "
            "drop the flag, or convert the model with `text-generation-server quantize`"
        )
    return None


def _undeclared(
    candidates: Collection[Format], tensors: TensorFiles, requested: str | None
) -> Quantization:
    for row in candidates:
        stored = {key: name for key, name in row.settings_tensors.items() if name in tensors}
        if stored or not row.needs_settings:
            values = {key: tensors.read_integer(name) for key, name in stored.items()}
            return _accept(_Source(row.name, Config(values, "the checkpoint's tensors")), requested)
    places = ["`quantization_config` in config.json", *(row.settings_file for row in candidates)]
    raise UserError(
        f"The weights look like {' or '.join(row.name for row in candidates)}, but their settings "
        f"are missing; restore {' or '.join(filter(None, places))}"
    )


def _accept(
    first: _Source, requested: str | None, others: Collection[_Source] = ()
) -> Quantization:
    """The others fill in what `first` leaves out, since each tool's loader reads its own file."""
    name, settings = first
    if name == auto_round.METHOD:
        name, settings = auto_round.as_plain_format(settings)
    row = _BY_NAME.get(name or "")
    if row is None:
        raise _unsupported(str(name), settings.origin)
    if requested not in (None, row.name):
        raise UserError(
            f"--quantize {requested} contradicts the checkpoint, which is {row.name} according to "
            f"{settings.origin}; drop the flag, since the format is detected"
        )
    warnings = _check_keys(row, settings)
    for method, other in others:
        if method not in (None, first.method, row.name):
            warnings.append(f"Ignoring {other.origin}, which is for {method} and not {row.name}")
            continue
        warnings += [*_check_keys(row, other), *_disagreements(row, settings, other)]
        settings = settings.with_fallback(other)
    if row.check_settings is not None:
        row.check_settings(settings)
    return Quantization(row, settings, tuple(warnings))


def _check_keys(row: Format, settings: Config) -> list[str]:
    for key, known in row.layouts.items():
        if key in settings and _spelling(settings, key) not in known:
            raise settings.invalid(
                key, f"{' or '.join(known)}; use a copy of the model in a plain {row.name} layout"
            )
    return row.keys.check(settings)


def _disagreements(row: Format, used: Config, other: Config) -> Iterator[str]:
    for key in ("bits", "group_size", *row.layouts):
        if key in used and key in other and _spelling(used, key) != _spelling(other, key):
            yield (
                f"`{key}` is {used.values[key]} in {used.origin}, which is used, "
                f"but {other.values[key]} in {other.origin}"
            )


def _spelling(settings: Config, key: str) -> str:
    return str(settings.values[key]).lower()


def _unsupported(name: str, evidence: str) -> UserError:
    return UserError(
        f"The checkpoint is quantized with {name} ({evidence}), which is not "
        f"supported; use a copy of the model that is dense or in one of {_SUPPORTED}"
    )
