"""Llama, with the hooks through which most other families state their differences."""

from dataclasses import dataclass

from torch import Tensor

from text_generation_server.backends.base import AttentionSpec, Nonlinearity, Operation
from text_generation_server.layers.attention import AttentionHeads
from text_generation_server.layers.experts import mixture
from text_generation_server.layers.linear import Adaptable
from text_generation_server.layers.mlp import feed_forward, read_nonlinearity
from text_generation_server.models.decoder import Block, Decoder

_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


@dataclass
class LlamaBlock(Block):
    head_norm: Operation | None
    o_proj: Adaptable
    post_attention_layernorm: Operation
    mlp: Adaptable

    def start(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        qkv = super().start(x, adapters)
        return self.head_norm(qkv) if self.head_norm else qkv

    def finish(self, x: Tensor, attended: Tensor, adapters: Tensor | None) -> Tensor:
        add, all_reduce = self.backend.add, self.backend.all_reduce
        x = add(x, all_reduce(self.o_proj(attended, adapters)))
        return add(x, all_reduce(self.mlp(self.post_attention_layernorm(x), adapters)))


class Llama(Decoder):
    def load_block(self, layer: int) -> LlamaBlock:
        prefix, attention = f"model.layers.{layer}", self.attention_spec(layer)
        query = attention.query_heads * attention.head_size
        kv = attention.kv_heads * attention.head_size
        heads, parent = AttentionHeads(self.backend, attention), f"{prefix}.self_attn"
        return LlamaBlock(
            self.backend,
            heads.spec,
            input_layernorm=self.load_norm(f"{prefix}.input_layernorm"),
            qkv=heads.qkv(*self.projections(parent, {"q_proj": query, "k_proj": kv, "v_proj": kv})),
            head_norm=self.load_head_norm(parent, heads.spec) if self.has_head_norms else None,
            o_proj=heads.output(self.projection(f"{parent}.o_proj", query, self.hidden_size)),
            post_attention_layernorm=self.load_norm(f"{prefix}.post_attention_layernorm"),
            mlp=self.load_mlp(layer),
        )

    def load_mlp(self, layer: int) -> Adaptable:
        if routing := self.routing(layer):
            if routing.chosen > routing.count:
                raise self.config.invalid("num_experts_per_tok", f"at most {routing.count}")
            router = self.projection(routing.router, self.hidden_size, routing.count)
            return mixture(self.backend, routing, router, self.nonlinearity())
        parent, inner = f"model.layers.{layer}.mlp", self.size("intermediate_size")
        return feed_forward(
            self.backend,
            self.projections(parent, {"gate_proj": inner, "up_proj": inner}),
            self.nonlinearity(),
            self.projection(f"{parent}.down_proj", inner, self.hidden_size),
        )

    def load_norm(self, module: str) -> Operation:
        weight = self.vector(f"{module}.weight") + self.norm_offset
        return self.backend.norm(weight, None, self.norm_epsilon(), centred=False)

    def load_head_norm(self, parent: str, spec: AttentionSpec) -> Operation:
        query, key = (
            self.head_gain(f"{parent}.{name}").float() + self.norm_offset
            for name in ("q_norm", "k_norm")
        )
        return self.backend.head_norm(spec, query, key, self.norm_epsilon())

    def norm_epsilon(self) -> float:
        return self.config.number("rms_norm_eps")

    def nonlinearity(self) -> Nonlinearity:
        return read_nonlinearity(self.config, "hidden_act")

    def attention_spec(self, layer: int) -> AttentionSpec:
        heads, size = self.size("num_attention_heads"), self.head_size()
        kv_heads = self.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise self.config.invalid("num_key_value_heads", f"a divisor of {heads} heads")
        is_limited = self.config.optional_integer("sliding_window") is not None
        window = self.size("sliding_window") if is_limited and self.has_window(layer) else None
        return AttentionSpec(heads, kv_heads, size, size**-0.5, window)

    def has_window(self, layer: int) -> bool:
        return False

    def listed_as_sliding(self, layer: int, default: bool) -> bool:
        """What `layer_types` says, in the configs that have it."""
        types = self.config.texts("layer_types")
        if types is None:
            return default
        if layer >= len(types) or types[layer] not in _LAYER_TYPES:
            raise self.config.invalid("layer_types", f"{' or '.join(_LAYER_TYPES)} for each layer")
        return _LAYER_TYPES[types[layer]]
