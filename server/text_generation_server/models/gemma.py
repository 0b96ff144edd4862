"""The three generations of Gemma, each as its difference from the one before."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from text_generation_server.backends.base import AttentionSpec, Nonlinearity, Operation
from text_generation_server.checkpoint import Config
from text_generation_server.layers.mlp import read_nonlinearity
from text_generation_server.models.llama import Llama, LlamaBlock


class Gemma(Llama):
    """Scaled embeddings, and norms that multiply by one more than their weight."""

    norm_offset = 1.0

    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden_size)

    def nonlinearity(self) -> Nonlinearity:
        kind = super().nonlinearity()
        return "gelu_tanh" if kind == "gelu" else kind  # What the first releases meant by it.


@dataclass
class Gemma2Block(LlamaBlock):
    pre_feedforward_layernorm: Operation
    post_feedforward_layernorm: Operation

    def finish(self, x: Tensor, attended: Tensor, adapters: Tensor | None) -> Tensor:
        add, all_reduce = self.backend.add, self.backend.all_reduce
        x = add(x, self.post_attention_layernorm(all_reduce(self.o_proj(attended, adapters))))
        fed_forward = all_reduce(self.mlp(self.pre_feedforward_layernorm(x), adapters))
        return add(x, self.post_feedforward_layernorm(fed_forward))


class Gemma2(Gemma):
    """Norms after each half of a block too, soft caps, and a window in every other layer."""

    def load_block(self, layer: int) -> Gemma2Block:
        prefix = f"model.layers.{layer}"
        return Gemma2Block(
            **vars(super().load_block(layer)),
            pre_feedforward_layernorm=self.load_norm(f"{prefix}.pre_feedforward_layernorm"),
            post_feedforward_layernorm=self.load_norm(f"{prefix}.post_feedforward_layernorm"),
        )

    def logit_cap(self) -> float | None:
        return self.config.optional_number("final_logit_softcapping")

    def nonlinearity(self) -> Nonlinearity:
        return read_nonlinearity(self.config, "hidden_activation")

    def attention_spec(self, layer: int) -> AttentionSpec:
        return replace(
            super().attention_spec(layer),
            scale=self.size("query_pre_attn_scalar") ** -0.5,
            soft_cap=self.config.optional_number("attn_logit_softcapping") or None,
        )

    def has_window(self, layer: int) -> bool:
        return self.listed_as_sliding(layer, layer % 2 == 0)


class Gemma3(Gemma2):
    """Normed heads in place of capped scores, and more windows, with frequencies of their own."""

    has_head_norms = True

    def attention_spec(self, layer: int) -> AttentionSpec:
        return replace(super().attention_spec(layer), soft_cap=None)

    def has_window(self, layer: int) -> bool:
        return self.listed_as_sliding(layer, (layer + 1) % self.size("sliding_window_pattern") > 0)

    def rope_settings(self) -> list[Config]:
        return [self.config.rope_for(kind) for kind in ("full_attention", "sliding_attention")]

    def rope_index(self, layer: int) -> int:
        return int(self.has_window(layer))
