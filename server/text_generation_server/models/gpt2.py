"""GPT-2: learned positions, LayerNorm, and `Conv1D` modules, whose weights are transposed."""

import re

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
)
from text_generation_server.models import settings

_CAUSAL_MASK = re.compile(r".*\.attn\.(masked_)?bias")


def gpt2(config: Config) -> Decoder:
    vocab, hidden = config.size("vocab_size"), config.size("n_embd")
    heads = config.size("n_head", maximum=settings.MAX_HEADS)
    intermediate, size = config.size("n_inner", 4 * hidden), hidden // heads
    if hidden % heads:
        raise config.invalid("n_head", f"a divisor of `n_embd`, which is {hidden}")
    if "rope_parameters" in config:
        raise config.invalid("rope_parameters", "absent: GPT-2 has no RoPE for --rope-* to scale")

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.number("layer_norm_epsilon"), is_layer_norm=True)

    def layer(index: int) -> Block:
        name = f"transformer.h.{index}"
        scale = size**-0.5 if config.flag("scale_attn_weights") else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        qkv = Linear(f"{name}.attn.c_attn", hidden, 3 * hidden, transposed=True)
        attention = Attention(
            f"{name}.attn",
            AttentionSpec(heads, heads, size, scale),
            in_proj=qkv.split(q_proj=hidden, k_proj=hidden, v_proj=hidden),
            out_proj=Linear(f"{name}.attn.c_proj", hidden, hidden, transposed=True),
        )
        mlp = Mlp(
            in_proj=(Linear(f"{name}.mlp.c_fc", hidden, intermediate, transposed=True),),
            act_fn=settings.act_fn(config, "activation_function"),
            out_proj=Linear(f"{name}.mlp.c_proj", intermediate, hidden, transposed=True),
        )
        return Block(Residual(norm(f"{name}.ln_1"), attention), Residual(norm(f"{name}.ln_2"), mlp))

    return Decoder(
        embedding=Embedding("transformer.wte", vocab, hidden),
        positions=Embedding("transformer.wpe", config.size("n_positions"), hidden),
        blocks=tuple(map(layer, settings.layers(config, "n_layer"))),
        norm=norm("transformer.ln_f"),
        head=Linear("lm_head", hidden, vocab),
        is_tied=config.flag("tie_word_embeddings"),
        rename=_full_name,
    )


def _full_name(name: str) -> str | None:
    """The original checkpoints have no `transformer.` prefix, and store their causal masks."""
    if _CAUSAL_MASK.fullmatch(name):
        return None
    return f"transformer.{name}" if name.startswith(("h.", "wte.", "wpe.", "ln_f.")) else name
