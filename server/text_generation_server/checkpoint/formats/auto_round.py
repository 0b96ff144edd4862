"""AutoRound's own `quant_method`, whose tensors are GPTQ's or AWQ's as `packing_format` says."""

from dataclasses import replace

from text_generation_server.checkpoint.config import Config

METHOD = "auto-round"

_GPTQ = ("gptq", "gptq")
_GPTQ_WITH_TRUE_ZEROS = ("gptq", "gptq_v2")
_AWQ = ("awq", "gemm")
_PACKINGS = {
    "auto_round:auto_gptq": _GPTQ,
    "auto_round:gptq": _GPTQ,
    "auto": _GPTQ,
    "auto_round": _GPTQ_WITH_TRUE_ZEROS,
    "auto_round:gptqmodel": _GPTQ_WITH_TRUE_ZEROS,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}


def as_plain_format(settings: Config) -> tuple[str, Config]:
    """The name of the format that the tensors are in, and the settings in its spelling."""
    packing = settings.text("packing_format", "auto")
    if packing not in _PACKINGS:
        expected = f"one of {', '.join(_PACKINGS)}; export the model as auto_gptq or auto_awq"
        raise settings.invalid("packing_format", expected)
    name, layout = _PACKINGS[packing]
    return name, replace(settings, values={**settings.values, "checkpoint_format": layout})
