"""Works out a checkpoint's format from its settings and its tensors' names."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.formats import FORMATS, Format
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.errors import UserError

_BY_NAME = {row.name: row for row in FORMATS}
_SUPPORTED = ", ".join(_BY_NAME)


class Quantization(NamedTuple):
    format: Format
    settings: Config


def check_request(requested: str | None) -> None:
    if requested is not None and requested not in _BY_NAME:
        raise UserError(f"--quantize {requested} is not supported; the formats are {_SUPPORTED}")


def declared_quantization(
    directory: Path, config: Config, requested: str | None
) -> Quantization | None:
    """What the JSON files say, the first one found winning. This needs no weights."""
    settings = config.section("quantization_config")
    if settings is not None and "quant_method" in settings:
        return _accept(settings.text("quant_method"), settings, requested)
    if (early := config.section("compression_config")) is not None:
        return _accept("compressed-tensors", early, requested)
    for row in FORMATS:
        if row.settings_file and (directory / row.settings_file).is_file():
            own = Config.read(directory / row.settings_file)
            return _accept(own.text("quant_method", row.name), own, requested)
    if settings is not None and settings.values:
        raise settings.invalid("quant_method", f"one of {_SUPPORTED}")
    return None


def detect(
    declared: Quantization | None, tensors: TensorFiles, requested: str | None
) -> Quantization | None:
    """The format that the weights are in. None means that they are dense."""
    suffixes = {name.rpartition(".")[2] for name in tensors}
    candidates = [row for row in FORMATS if row.parts[0] in suffixes]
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
            return _accept(row.name, Config(values, "the checkpoint's tensors"), requested)
    places = ["`quantization_config` in config.json", *(row.settings_file for row in candidates)]
    raise UserError(
        f"The weights look like {' or '.join(row.name for row in candidates)}, but their settings "
        f"are missing; restore {' or '.join(filter(None, places))}"
    )


def _accept(method: str, settings: Config, requested: str | None) -> Quantization:
    row = _BY_NAME.get(method.lower().replace("_", "-"))
    if row is None:
        raise UserError(
            f"The checkpoint is quantized with {method} ({settings.origin}), which is not "
            f"supported; use a copy of the model that is dense or in one of {_SUPPORTED}"
        )
    if requested not in (None, row.name):
        raise UserError(
            f"--quantize {requested} contradicts the checkpoint, which is {row.name} according to "
            f"{settings.origin}; drop the flag, since the format is detected"
        )
    for key, known in row.layouts.items():
        if key in settings and str(settings.values[key]).lower() not in known:
            raise settings.invalid(
                key, f"{' or '.join(known)}; use a copy of the model in a plain {row.name} layout"
            )
    if row.check_settings is not None:
        row.check_settings(settings)
    return Quantization(row, settings)
