"""Phi-3: Mistral with Q, K and V in one module, and gate and up in another."""

from dataclasses import replace

from text_generation_server.checkpoint import Config
from text_generation_server.layers import Block, Decoder, Linear
from text_generation_server.models import llama, settings


def phi3(config: Config) -> Decoder:
    rope = settings.rotary(config, fraction_key="partial_rotary_factor")
    if rope.rope_type == "yarn":  # Early Phi-3 configs use this name for LongRoPE.
        rope = replace(rope, parameters=rope.parameters.updated({"rope_type": "longrope"}))

    def layer(index: int) -> Block:
        attention = llama.attention(config, index, rope, settings.sliding_window(config))
        mlp = llama.mlp(config, index)
        return llama.block(
            config,
            index,
            replace(attention, in_proj=_merged("qkv_proj", attention.in_proj)),
            replace(mlp, in_proj=_merged("gate_up_proj", mlp.in_proj)),
        )

    return llama.decoder(config, rope, layer)


def _merged(module: str, parts: tuple[Linear, ...]) -> tuple[Linear, ...]:
    parent = parts[0].name.rpartition(".")[0]
    widths = {part.name.rpartition(".")[2]: part.out_features for part in parts}
    return Linear(f"{parent}.{module}", parts[0].in_features, sum(widths.values())).split(**widths)
