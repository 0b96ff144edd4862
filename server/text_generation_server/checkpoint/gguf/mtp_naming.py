"""Names the tensors of the MTP head, which llama.cpp stores as a block after the model's last.

That block has a layer's usual tensors, and the head's own under `nextn`.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from text_generation_server.checkpoint.gguf.recurrent_naming import Named
from text_generation_server.checkpoint.gguf.settings import Settings
from text_generation_server.checkpoint.storage import Header
from text_generation_server.utils.errors import UserError

_BLOCK = re.compile(r"blk\.(\d{1,4})\.")
_COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")
# The head's own modules have one name in DeepSeek's and GLM's checkpoints, and another in Qwen's.
_MODULES = {
    "nextn.eh_proj": ("eh_proj", "fc"),
    "nextn.enorm": ("enorm", "pre_fc_norm_embedding"),
    "nextn.hnorm": ("hnorm", "pre_fc_norm_hidden"),
    "nextn.shared_head_norm": ("shared_head.norm", "norm"),
}


def translate(
    translate_block: Callable[[Settings, Header], Named], settings: Settings, header: Header
) -> Named:
    """`translate_block`, with the head's tensors named as in the model's own repository."""
    match, sizes = _BLOCK.match(header.stored_name), settings.sizes
    if match is None or not 0 <= (depth := int(match[1]) - sizes.layers) < sizes.draft_layers:
        return translate_block(settings, header)
    rest = header.stored_name[match.end() :]
    if depth or rest.startswith(_COPIES):
        return []

    architecture, is_qwen = settings.architecture, "mtp_num_hidden_layers" in settings.config
    own = {module: names[is_qwen] for module, names in _MODULES.items()}
    with_head = replace(architecture, layer_modules={**architecture.layer_modules, **own})
    layer = f"{architecture.layers}.{sizes.layers}."
    try:
        named = translate_block(settings._replace(architecture=with_head), header)
    except UserError:
        # The model does not need the tensor. The head will refuse it, under its stored name.
        named = [(layer + rest, header)]
    if not is_qwen:
        return named
    prefix = "mtp." if rest.startswith("nextn.") else "mtp.layers.0."
    return [(prefix + name.removeprefix(layer), each) for name, each in named]
