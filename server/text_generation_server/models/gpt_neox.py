"""GPT-NeoX: LayerNorm, one QKV matrix interleaved by head, and usually a parallel residual."""

from dataclasses import dataclass

from torch import Tensor

from text_generation_server.backends.base import AttentionSpec, Nonlinearity, Operation
from text_generation_server.layers.attention import AttentionHeads
from text_generation_server.layers.linear import Adaptable
from text_generation_server.layers.mlp import feed_forward, read_nonlinearity
from text_generation_server.models.decoder import Block, Decoder


@dataclass
class GptNeoxBlock(Block):
    dense: Adaptable
    post_attention_layernorm: Operation
    mlp: Adaptable
    parallel: bool

    def finish(self, x: Tensor, attended: Tensor, adapters: Tensor | None) -> Tensor:
        add, all_reduce = self.backend.add, self.backend.all_reduce
        projected = self.dense(attended, adapters)
        if self.parallel:
            both = add(projected, self.mlp(self.post_attention_layernorm(x), adapters))
            return add(x, all_reduce(both))
        x = add(x, all_reduce(projected))
        return add(x, all_reduce(self.mlp(self.post_attention_layernorm(x), adapters)))


class GptNeox(Decoder):
    embedding_name = "gpt_neox.embed_in"
    final_norm_name = "gpt_neox.final_layer_norm"
    head_name = "embed_out"

    def load_block(self, layer: int) -> GptNeoxBlock:
        prefix, hidden = f"gpt_neox.layers.{layer}", self.hidden_size
        count, size = self.size("num_attention_heads"), self.head_size()
        width, inner = count * size, self.size("intermediate_size")
        heads = AttentionHeads(self.backend, self.attention_spec(layer))
        divisors = self.divisors_name(layer)
        return GptNeoxBlock(
            self.backend,
            heads.spec,
            input_layernorm=self.load_norm(f"{prefix}.input_layernorm"),
            qkv=heads.interleaved_qkv(
                self.projection(f"{prefix}.attention.query_key_value", hidden, 3 * width)
            ),
            dense=heads.output(self.projection(f"{prefix}.attention.dense", width, hidden)),
            post_attention_layernorm=self.load_norm(f"{prefix}.post_attention_layernorm"),
            mlp=feed_forward(
                self.backend,
                [self.projection(f"{prefix}.mlp.dense_h_to_4h", hidden, inner)],
                self.nonlinearity(),
                self.projection(f"{prefix}.mlp.dense_4h_to_h", inner, hidden),
                1 / self.vector(divisors, inner) if self.checkpoint.has(divisors) else None,
            ),
            parallel=self.has_parallel_residual(),
        )

    def load_norm(self, module: str) -> Operation:
        weight, bias = self.vector(f"{module}.weight"), self.vector(f"{module}.bias")
        return self.backend.norm(weight, bias, self.norm_epsilon(), centred=True)

    def norm_epsilon(self) -> float:
        return self.config.number("layer_norm_eps")

    def nonlinearity(self) -> Nonlinearity:
        return read_nonlinearity(self.config, "hidden_act")

    def divisors_name(self, layer: int) -> str:
        # GELU cannot absorb a quantizer's scaling of the next layer's inputs, so it is stored.
        return f"gpt_neox.layers.{layer}.mlp.act.scales"

    def has_parallel_residual(self) -> bool:
        return self.config.flag("use_parallel_residual", True)

    def attention_spec(self, layer: int) -> AttentionSpec:
        heads, size = self.size("num_attention_heads"), self.head_size()
        return AttentionSpec(heads, heads, size, size**-0.5)
