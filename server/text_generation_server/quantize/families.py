"""Where each model family keeps the matrices to quantize, and which of them share an input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from text_generation_server.checkpoint import Config
from text_generation_server.errors import UserError


class Role(Enum):
    QUERY_KEY = auto()
    VALUE = auto()
    ATTENTION_OUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    HEAD = auto()


@dataclass(frozen=True)
class Stage:
    """The modules of a layer that read one input, and the norm that produces it, if any."""

    modules: Mapping[str, Role]
    norm: str | None = None
    output_norm: str | None = None
    """Between the module and the residual stream."""


@dataclass(frozen=True)
class Family:
    stages: tuple[Stage, ...]
    """Attention's two, then the MLP's two."""
    layers: str = "model.layers"
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    tied_by_default: bool = False
    norm_offset: float = 0.0
    """Norms multiply by their weight plus this."""
    centres_norms: bool = False
    ungated_activation: str | None = None
    """The module between the up and down projections, where there is no gate."""

    def divisors_name(self, layer: int) -> str:
        """The tensor that an ungated activation's output is divided by."""
        return f"{self.layers}.{layer}.{self.ungated_activation}.scales"


def _gated_stages(
    mlp_norm: str, after_attention: str | None = None, after_mlp: str | None = None
) -> tuple[Stage, ...]:
    attention = {
        "self_attn.q_proj": Role.QUERY_KEY,
        "self_attn.k_proj": Role.QUERY_KEY,
        "self_attn.v_proj": Role.VALUE,
    }
    return (
        Stage(attention, "input_layernorm"),
        Stage({"self_attn.o_proj": Role.ATTENTION_OUT}, output_norm=after_attention),
        Stage({"mlp.gate_proj": Role.GATE, "mlp.up_proj": Role.UP}, mlp_norm),
        Stage({"mlp.down_proj": Role.DOWN}, output_norm=after_mlp),
    )


_LLAMA = Family(_gated_stages("post_attention_layernorm"))
_GEMMA2 = replace(
    _LLAMA,
    stages=_gated_stages(
        "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
    ),
    tied_by_default=True,
    norm_offset=1.0,
)
_GPT_NEOX = Family(
    stages=(
        Stage({"attention.query_key_value": Role.QUERY_KEY}, "input_layernorm"),
        Stage({"attention.dense": Role.ATTENTION_OUT}),
        Stage({"mlp.dense_h_to_4h": Role.UP}, "post_attention_layernorm"),
        Stage({"mlp.dense_4h_to_h": Role.DOWN}),
    ),
    layers="gpt_neox.layers",
    embedding="gpt_neox.embed_in",
    final_norm="gpt_neox.final_layer_norm",
    head="embed_out",
    centres_norms=True,
    ungated_activation="mlp.act",
)
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "gemma2": _GEMMA2,
    "gpt_neox": _GPT_NEOX,
}


def family_of(config: Config) -> Family:
    if config.model_type not in _FAMILIES:
        raise UserError(
            f"Models of type {config.model_type} cannot be quantized; "
            f"the supported types are {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[config.model_type]
