"""Llama, and the families that differ from it only in which layers have a window."""

from dataclasses import dataclass

from torch import Tensor

from text_generation_server.backends.base import AttentionSpec, Nonlinearity, Operation
from text_generation_server.layers.attention import AttentionHeads
from text_generation_server.layers.mlp import feed_forward, read_nonlinearity
from text_generation_server.models.decoder import Block, Decoder

_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


@dataclass
class LlamaBlock(Block):
    o_proj: Operation
    post_attention_layernorm: Operation
    mlp: Operation

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        add, all_reduce = self.backend.add, self.backend.all_reduce
        x = add(x, all_reduce(self.o_proj(attended)))
        return add(x, all_reduce(self.mlp(self.post_attention_layernorm(x))))


class Llama(Decoder):
    def load_block(self, layer: int) -> LlamaBlock:
        prefix, hidden = f"model.layers.{layer}", self.hidden_size
        attention, inner = self.attention_spec(layer), self.size("intermediate_size")
        query_width = attention.query_heads * attention.head_size
        kv_width = attention.kv_heads * attention.head_size
        heads = AttentionHeads(self.backend, attention)
        return LlamaBlock(
            self.backend,
            heads.spec,
            input_layernorm=self.load_norm(f"{prefix}.input_layernorm"),
            qkv=heads.qkv(
                self.projection(f"{prefix}.self_attn.q_proj", hidden, query_width),
                self.projection(f"{prefix}.self_attn.k_proj", hidden, kv_width),
                self.projection(f"{prefix}.self_attn.v_proj", hidden, kv_width),
            ),
            o_proj=heads.output(self.projection(f"{prefix}.self_attn.o_proj", query_width, hidden)),
            post_attention_layernorm=self.load_norm(f"{prefix}.post_attention_layernorm"),
            mlp=feed_forward(
                self.backend,
                [self.projection(f"{prefix}.mlp.{p}_proj", hidden, inner) for p in ("gate", "up")],
                self.nonlinearity(),
                self.projection(f"{prefix}.mlp.down_proj", inner, hidden),
            ),
        )

    def load_norm(self, module: str) -> Operation:
        return self.backend.norm(self.norm_weight(module), None, self.norm_epsilon(), centred=False)

    def norm_epsilon(self) -> float:
        return self.config.number("rms_norm_eps", 1e-6)

    def norm_weight(self, module: str) -> Tensor:
        return self.vector(f"{module}.weight")

    def nonlinearity(self) -> Nonlinearity:
        return read_nonlinearity(self.config, "hidden_act", "silu")

    def attention_spec(self, layer: int) -> AttentionSpec:
        heads, size = self.size("num_attention_heads"), self.head_size()
        kv_heads = self.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise self.config.invalid("num_key_value_heads", f"a divisor of {heads} heads")
        window = self.config.optional_integer("sliding_window", 4096)
        has_window = window is not None and self.has_window(layer)
        window = self.size("sliding_window", window) if has_window else None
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


class Mistral(Llama):
    default_max_positions = 131_072

    def has_window(self, layer: int) -> bool:
        return True


class Qwen2(Llama):
    default_max_positions = 32_768

    def has_window(self, layer: int) -> bool:
        if not self.config.flag("use_sliding_window", False):
            return False
        return self.listed_as_sliding(layer, layer >= self.config.integer("max_window_layers", 28))
