"""Gemma2: Llama with norms after each half of a block too, soft caps and alternating windows."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from text_generation_server.backends.base import AttentionSpec, Nonlinearity, Operation
from text_generation_server.layers.mlp import read_nonlinearity
from text_generation_server.models.llama import Llama, LlamaBlock


@dataclass
class Gemma2Block(LlamaBlock):
    pre_feedforward_layernorm: Operation
    post_feedforward_layernorm: Operation

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        add, all_reduce = self.backend.add, self.backend.all_reduce
        x = add(x, self.post_attention_layernorm(all_reduce(self.o_proj(attended))))
        fed_forward = all_reduce(self.mlp(self.pre_feedforward_layernorm(x)))
        return add(x, self.post_feedforward_layernorm(fed_forward))


class Gemma2(Llama):
    default_max_positions = 8192
    default_tied = True

    def load_block(self, layer: int) -> Gemma2Block:
        prefix = f"model.layers.{layer}"
        return Gemma2Block(
            **vars(super().load_block(layer)),
            pre_feedforward_layernorm=self.load_norm(f"{prefix}.pre_feedforward_layernorm"),
            post_feedforward_layernorm=self.load_norm(f"{prefix}.post_feedforward_layernorm"),
        )

    def logit_cap(self) -> float | None:
        return self.config.optional_number("final_logit_softcapping", 30.0)

    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden_size)

    def head_size(self) -> int:
        return self.size("head_dim", 256)

    def norm_weight(self, module: str) -> Tensor:
        return 1 + super().norm_weight(module)

    def nonlinearity(self) -> Nonlinearity:
        return read_nonlinearity(self.config, "hidden_activation", "gelu_pytorch_tanh")

    def attention_spec(self, layer: int) -> AttentionSpec:
        return replace(
            super().attention_spec(layer),
            scale=self.config.number("query_pre_attn_scalar", 256) ** -0.5,
            soft_cap=self.config.optional_number("attn_logit_softcapping", 50.0) or None,
        )

    def has_window(self, layer: int) -> bool:
        return self.listed_as_sliding(layer, layer % 2 == 0)
