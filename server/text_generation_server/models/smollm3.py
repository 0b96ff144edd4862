"""SmolLM3: Llama with some layers that have no position embedding at all (NoPE)."""

from text_generation_server.checkpoint import Config
from text_generation_server.layers import Block, Decoder
from text_generation_server.models import llama, settings


def smollm3(config: Config) -> Decoder:
    rope = settings.rotary(config)

    def layer(index: int) -> Block:
        has_rope = _has_rope(config, index)
        is_sliding = config.flag("use_sliding_window") and not has_rope
        window = settings.window(config, index, is_sliding)
        attention = llama.attention(config, index, rope if has_rope else None, window)
        return llama.block(config, index, attention, llama.mlp(config, index))

    return llama.decoder(config, rope, layer)


def _has_rope(config: Config, index: int) -> bool:
    if "no_rope_layers" not in config:
        return (index + 1) % config.size("no_rope_layer_interval") > 0
    flags = config.numbers("no_rope_layers")  # Despite the name, 1 means that a layer has RoPE.
    if index >= len(flags):
        raise config.invalid("no_rope_layers", "a list with 0 or 1 for each layer")
    return bool(flags[index])
