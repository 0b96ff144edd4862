"""What a checkpoint says about its activations.

W8A8 and W4A4 describe how GPUs with such arithmetic run a file. Its weights stand alone, and wider
activations only come closer to the source model, so the scales of activations and of the KV cache
are left out. A tensor that changes the product itself is refused.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from text_generation_server.checkpoint.formats import dialects
from text_generation_server.checkpoint.formats.schemes import ACTIVATION_KEYS
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.checkpoint.config import Config
    from text_generation_server.checkpoint.tensors import TensorFiles

_SCALE = re.compile(
    r"[._](activation_scale|input_scale_ub|(input|output|[qkv])_(scale|global_scale|zero_point)"
    r"|kv_scale|prob_scale|[kv]_bias)$"
)
_IN_THE_PRODUCT = re.compile(r"\.(pre_quant_scale|svdquant_lora_[ab])$")
_KEYS = ("activation_scheme", "activation_scale_ub", "kv_cache_scheme", "kv_cache_quant_algo")


def leave_out(tensors: TensorFiles, settings: Config) -> list[str]:
    """Drops the activations' scales from `tensors`. Returns a warning, if there is cause for it."""
    if name := next(filter(_IN_THE_PRODUCT.search, tensors), None):
        raise UserError(
            f"Tensor {name} in {tensors.header(name).path} changes its layer's product at run "
            "time, which is not supported; use a copy quantized without AWQ or SVDQuant"
        )
    if any(map(_SCALE.search, tensors)):
        tensors.rename(lambda name: None if _SCALE.search(name) else name)
    elif not _are_quantized(settings):
        return []
    return [
        "Activations and the KV cache are not quantized as the checkpoint describes: "
        "only its weights are used, and its other scales are ignored"
    ]


def _are_quantized(settings: Config) -> bool:
    if any(settings.values.get(key) for key in _KEYS):
        return True
    if "quant_algo" in settings:
        names = {each.text("quant_algo") for each in dialects.modelopt_algorithms(settings)}
        return not names.issubset(dialects.MODELOPT_WEIGHT_ONLY)
    table = settings.section("config_groups")
    groups = filter(None, map(table.section, table.values)) if table else ()
    return any(key in group for group in groups for key in ACTIVATION_KEYS)
