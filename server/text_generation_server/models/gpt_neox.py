"""GPT-NeoX: LayerNorm, one QKV matrix interleaved by head, and usually a parallel residual."""

from text_generation_server.backends.specs import AttentionSpec
from text_generation_server.checkpoint import Config
from text_generation_server.layers import (
    Attention,
    Block,
    Decoder,
    Embedding,
    Linear,
    Mlp,
    Norm,
    Residual,
    Vector,
)
from text_generation_server.models import settings


def gpt_neox(config: Config) -> Decoder:
    vocab, hidden = config.size("vocab_size"), config.size("hidden_size")
    heads, size = config.size("num_attention_heads"), settings.head_size(config)
    intermediate = config.size("intermediate_size")
    rope = settings.rotary(config, theta_key="rotary_emb_base", fraction_key="rotary_pct")

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.number("layer_norm_eps"), is_layer_norm=True)

    def layer(index: int) -> Block:
        name = f"gpt_neox.layers.{index}"
        attention = Attention(
            f"{name}.attention",
            AttentionSpec(heads, heads, size, scale=size**-0.5),
            in_proj=(Linear(f"{name}.attention.query_key_value", hidden, 3 * heads * size),),
            out_proj=Linear(f"{name}.attention.dense", heads * size, hidden),
            rope=rope,
        )
        mlp = Mlp(
            in_proj=(Linear(f"{name}.mlp.dense_h_to_4h", hidden, intermediate),),
            act_fn=settings.act_fn(config),
            out_proj=Linear(f"{name}.mlp.dense_4h_to_h", intermediate, hidden),
            act_scales=Vector(f"{name}.mlp.act.scales", intermediate, is_optional=True),
        )
        return Block(
            Residual(norm(f"{name}.input_layernorm"), attention),
            Residual(norm(f"{name}.post_attention_layernorm"), mlp),
            is_parallel=config.flag("use_parallel_residual"),
        )

    return Decoder(
        embedding=Embedding("gpt_neox.embed_in", vocab, hidden),
        positions=rope,
        blocks=tuple(map(layer, settings.layers(config))),
        norm=norm("gpt_neox.final_layer_norm"),
        head=Linear("embed_out", hidden, vocab),
        is_tied=config.flag("tie_word_embeddings"),
    )
