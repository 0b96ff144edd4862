"""A layer's matrices in the order that they are quantized, grouped by the input that they share."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from text_generation_server.layers.projection import StoredProjection
from text_generation_server.models.decoder import Decoder
from text_generation_server.models.gemma import Gemma2
from text_generation_server.models.gpt_neox import GptNeox


class Role(Enum):
    QUERY_KEY = auto()
    VALUE = auto()
    ATTENTION_OUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    HEAD = auto()


class Part(NamedTuple):
    module: str
    """Its own name, even where it is stored in a fused module."""
    role: Role
    stored: StoredProjection


class Stage(NamedTuple):
    """The matrices that read one input, and the norm that produces it, if any."""

    parts: list[Part]
    norm: str | None = None
    output_norm: str | None = None
    """Between the matrix and the residual stream."""


def stages_of(model: Decoder, layer: int) -> list[Stage]:
    """Attention's two, then one that has every MLP's inputs, then each MLP's output."""
    return (_neox_stages if isinstance(model, GptNeox) else _llama_stages)(model, layer)


def _llama_stages(model: Decoder, layer: int) -> list[Stage]:
    prefix, spec, hidden = f"model.layers.{layer}", model.attention_spec(layer), model.hidden_size
    query, kv = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size
    mlp_norm, after_attention, after_mlp = f"{prefix}.post_attention_layernorm", None, None
    if isinstance(model, Gemma2):
        after_attention, mlp_norm = mlp_norm, f"{prefix}.pre_feedforward_layernorm"
        after_mlp = f"{prefix}.post_feedforward_layernorm"

    if routing := model.routing(layer):
        inner, inputs, downs = routing.inner, [], []
        for gate, up, down in routing.experts():
            inputs.append(_part(model, gate, Role.GATE, hidden, inner))
            inputs.append(_part(model, up, Role.UP, hidden, inner))
            downs.append(down)
    else:
        inner, downs = model.size("intermediate_size"), [f"{prefix}.mlp.down_proj"]
        widths = {"gate_proj": inner, "up_proj": inner}
        inputs = _siblings(model, f"{prefix}.mlp", widths, [Role.GATE, Role.UP])
    widths = {"q_proj": query, "k_proj": kv, "v_proj": kv}
    roles = [Role.QUERY_KEY, Role.QUERY_KEY, Role.VALUE]
    output = _part(model, f"{prefix}.self_attn.o_proj", Role.ATTENTION_OUT, query, hidden)
    return [
        Stage(_siblings(model, f"{prefix}.self_attn", widths, roles), f"{prefix}.input_layernorm"),
        Stage([output], output_norm=after_attention),
        Stage(inputs, mlp_norm),
        *(Stage([_part(model, m, Role.DOWN, inner, hidden)], output_norm=after_mlp) for m in downs),
    ]


def _neox_stages(model: Decoder, layer: int) -> list[Stage]:
    prefix, spec = f"gpt_neox.layers.{layer}", model.attention_spec(layer)
    hidden, inner = model.hidden_size, model.size("intermediate_size")
    width = spec.query_heads * spec.head_size
    qkv = _part(model, f"{prefix}.attention.query_key_value", Role.QUERY_KEY, hidden, 3 * width)
    up = _part(model, f"{prefix}.mlp.dense_h_to_4h", Role.UP, hidden, inner)
    return [
        Stage([qkv], f"{prefix}.input_layernorm"),
        Stage([_part(model, f"{prefix}.attention.dense", Role.ATTENTION_OUT, width, hidden)]),
        Stage([up], f"{prefix}.post_attention_layernorm"),
        Stage([_part(model, f"{prefix}.mlp.dense_4h_to_h", Role.DOWN, inner, hidden)]),
    ]


def _part(model: Decoder, module: str, role: Role, inputs: int, outputs: int) -> Part:
    return Part(module, role, model.projection(module, inputs, outputs))


def _siblings(
    model: Decoder, parent: str, widths: Mapping[str, int], roles: list[Role]
) -> list[Part]:
    found = zip(widths, roles, model.projections(parent, widths), strict=True)
    return [Part(f"{parent}.{name}", role, stored) for name, role, stored in found]
