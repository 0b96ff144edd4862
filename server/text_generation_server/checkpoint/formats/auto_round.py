"""AutoRound's own `quant_method`, whose tensors are GPTQ's or AWQ's as `packing_format` says."""

from text_generation_server.checkpoint.config import Config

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


def as_plain_format(method: str | None, settings: Config) -> tuple[str | None, Config]:
    """Translates AutoRound's method and settings into GPTQ's or AWQ's. Others are unchanged."""
    if method != "auto-round":
        return method, settings
    packing = settings.text("packing_format", "auto")
    if packing not in _PACKINGS:
        expected = f"one of {', '.join(_PACKINGS)}; export the model as auto_gptq or auto_awq"
        raise settings.invalid("packing_format", expected)
    name, layout = _PACKINGS[packing]
    return name, settings.updated({"checkpoint_format": layout})
