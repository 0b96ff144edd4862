"""Llama. Most other families are built from these functions, and state only their differences."""

from collections.abc import Callable

from text_generation_server.backends.specs import ActFn, AttentionSpec
from text_generation_server.checkpoint import Config
from text_generation_server.layers import (
    Attention,
    Block,
    Decoder,
    Embedding,
    Linear,
    Mixer,
    Mlp,
    MoE,
    Norm,
    Residual,
    Rope,
)
from text_generation_server.models import settings

LAYERS = "model.layers"


def llama(config: Config) -> Decoder:
    rope = settings.rotary(config)

    def layer(index: int) -> Block:
        return block(config, index, attention(config, index, rope), mlp(config, index))

    return decoder(config, rope, layer)


def decoder(
    config: Config, rope: Rope, layer: Callable[[int], Block], norm: Norm | None = None
) -> Decoder:
    vocab, hidden = config.size("vocab_size"), config.size("hidden_size")
    return Decoder(
        embedding=Embedding("model.embed_tokens", vocab, hidden),
        positions=rope,
        blocks=tuple(map(layer, settings.layers(config))),
        norm=norm or rms_norm(config, "model.norm"),
        head=Linear("lm_head", hidden, vocab),
        is_tied=config.flag("tie_word_embeddings"),
    )


def block(config: Config, index: int, attention: Mixer, mlp: Mlp | MoE) -> Block:
    name = f"model.layers.{index}"
    return Block(
        Residual(rms_norm(config, f"{name}.input_layernorm"), attention),
        Residual(rms_norm(config, f"{name}.post_attention_layernorm"), mlp),
    )


def attention(
    config: Config, index: int, rope: Rope | None, window: int | None = None, layers: str = LAYERS
) -> Attention:
    name, hidden = f"{layers}.{index}.self_attn", config.size("hidden_size")
    heads, size = config.size("num_attention_heads"), settings.head_size(config)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of {heads} heads")
    return Attention(
        name,
        AttentionSpec(heads, kv_heads, size, scale=size**-0.5, window=window),
        in_proj=(
            Linear(f"{name}.q_proj", hidden, heads * size),
            Linear(f"{name}.k_proj", hidden, kv_heads * size),
            Linear(f"{name}.v_proj", hidden, kv_heads * size),
        ),
        out_proj=Linear(f"{name}.o_proj", heads * size, hidden),
        rope=rope,
    )


def mlp(config: Config, index: int, act_fn: ActFn | None = None, layers: str = LAYERS) -> Mlp:
    name = f"{layers}.{index}.mlp"
    return gated_mlp(config, name, config.size("intermediate_size"), act_fn)


def gated_mlp(
    config: Config,
    name: str,
    size: int,
    act_fn: ActFn | None = None,
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Mlp:
    hidden = config.size("hidden_size")
    gate, up, down = (f"{name}.{module}" for module in modules)
    return Mlp(
        in_proj=(Linear(gate, hidden, size), Linear(up, hidden, size)),
        act_fn=act_fn or settings.act_fn(config),
        out_proj=Linear(down, size, hidden),
    )


def rms_norm(config: Config, name: str) -> Norm:
    return Norm(name, config.size("hidden_size"), config.number("rms_norm_eps"))
