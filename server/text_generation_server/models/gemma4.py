"""Gemma 4. It has Gemma 3's block, with plain RMSNorms and a learned factor after it.

Its full-attention layers have wider heads, of which RoPE turns a quarter. E2B and E4B add per-layer
embeddings, and share KV caches in their later layers. The larger models take the keys as values in
full attention, and 26B-A4B has an MoE beside each MLP. They also let the tokens of an image see one
another, but only in the sliding layers.
"""

import math
from dataclasses import replace

from text_generation_server.backends.specs import RoutingSpec
from text_generation_server.checkpoint import Config
from text_generation_server.checkpoint.rope import FULL, SLIDING
from text_generation_server.layers import (
    Attention,
    Block,
    Decoder,
    Embedding,
    Linear,
    Mlp,
    MoE,
    Norm,
    Residual,
    Vector,
)
from text_generation_server.layers.attention_variants import NormedValueAttention, SharedKvAttention
from text_generation_server.layers.layer_scale import LayerScale
from text_generation_server.layers.mlp_beside_moe import MlpBesideMoE
from text_generation_server.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from text_generation_server.models import gemma4_settings, llama, settings

_ACT_FN = "hidden_activation"


def gemma4(config: Config) -> Decoder:
    """The 12B model's type, `gemma4_unified_text`, has no keys for per-layer embeddings or MoE."""
    hidden = config.size("hidden_size")
    has_ple = config.integer("hidden_size_per_layer_input", 0) != 0
    has_moe = config.flag("enable_moe_block", False)
    has_bidirectional_images = config.values.get("use_bidirectional_attention") == "vision"
    types = gemma4_settings.layer_types(config)
    sources = gemma4_settings.kv_sources(config, types)
    shared = frozenset(index for index, source in enumerate(sources) if source != index)
    configs = {kind: gemma4_settings.for_layer_type(config, types, kind) for kind in types}
    ropes = {kind: gemma4_settings.rotary(own, kind) for kind, own in configs.items()}

    def attention(index: int) -> Attention:
        kind, name = types[index], f"model.layers.{index}.self_attn"
        window = config.size("sliding_window") if kind == SLIDING else None
        plain = llama.attention(configs[kind], index, None, window)
        allows_bidirectional = has_bidirectional_images and kind == SLIDING
        spec = replace(plain.spec, scale=1.0, allows_bidirectional=allows_bidirectional)
        q, k, v = plain.in_proj
        q_norm, k_norm = (_norm(config, f"{name}.{each}_norm", spec.head_size) for each in "qk")
        if index in shared:
            return SharedKvAttention(
                name,
                spec,
                in_proj=(q,),
                out_proj=plain.out_proj,
                rope=ropes[kind],
                query_norm=q_norm,
                source=f"model.layers.{sources[index]}.self_attn",
            )
        return NormedValueAttention(
            name,
            spec,
            in_proj=(q, k) if kind == FULL and config.flag("attention_k_eq_v") else (q, k, v),
            out_proj=plain.out_proj,
            rope=ropes[kind],
            qk_norm=(q_norm, k_norm),
        )

    def layer(index: int) -> Block:
        name = f"model.layers.{index}"
        is_wide = config.flag("use_double_wide_mlp") and index in shared
        size = config.size("intermediate_size") * (2 if is_wide else 1)
        mlp = Residual(
            _norm(config, f"{name}.pre_feedforward_layernorm"),
            llama.gated_mlp(config, f"{name}.mlp", size, settings.act_fn(config, _ACT_FN)),
            _norm(config, f"{name}.post_feedforward_layernorm"),
        )
        scale = LayerScale(Vector(f"{name}.layer_scalar", 1), hidden)
        return Block(
            Residual(
                _norm(config, f"{name}.input_layernorm"),
                attention(index),
                _norm(config, f"{name}.post_attention_layernorm"),
            ),
            _with_moe(config, name, mlp) if has_moe else mlp,
            tail=(_per_layer_input(config, index), scale) if has_ple else (scale,),
        )

    decoder = llama.decoder(config, ropes[FULL], layer)
    return replace(
        decoder,
        embedding=replace(decoder.embedding, scale=math.sqrt(hidden)),
        per_layer_embedding=_per_layer_embedding(config, len(types)) if has_ple else None,
        logit_cap=config.optional_number("final_logit_softcapping"),
        rename=gemma4_settings.TensorNames(shared),
    )


def _with_moe(config: Config, name: str, mlp: Residual[Mlp]) -> MlpBesideMoE:
    hidden, size = config.size("hidden_size"), config.size("moe_intermediate_size")
    count, act_fn = config.size("num_experts", maximum=settings.MAX_EXPERTS), mlp.body.act_fn
    moe = MoE(
        Linear(f"{name}.router.proj", hidden, count),
        RoutingSpec(config.size("top_k_experts", maximum=count), renormalize=True),
        tuple(llama.gated_mlp(config, f"{name}.experts.{e}", size, act_fn) for e in range(count)),
        expert_scales=Vector(f"{name}.router.per_expert_scale", count),
    )
    before, after = f"{name}.pre_feedforward_layernorm", f"{name}.post_feedforward_layernorm"
    return MlpBesideMoE(
        replace(mlp, post_norm=_norm(config, f"{after}_1")),
        Residual(_norm(config, f"{before}_2"), moe, _norm(config, f"{after}_2")),
        router_scale=Vector(f"{name}.router.scale", hidden),
        post_norm=_norm(config, after),
    )


def _per_layer_embedding(config: Config, layers: int) -> PerLayerEmbedding:
    hidden, vocab = config.size("hidden_size"), config.size("vocab_size")
    size = config.size("hidden_size_per_layer_input")
    if (count := config.size("vocab_size_per_layer_input")) < vocab:
        raise config.invalid("vocab_size_per_layer_input", f"at least `vocab_size`, {vocab}")
    return PerLayerEmbedding(
        Embedding("model.embed_tokens_per_layer", count, layers * size, scale=math.sqrt(size)),
        Linear("model.per_layer_model_projection", hidden, layers * size, stays_dense=True),
        _norm(config, "model.per_layer_projection_norm", size),
    )


def _per_layer_input(config: Config, index: int) -> PerLayerInput:
    name, hidden = f"model.layers.{index}", config.size("hidden_size")
    size = config.size("hidden_size_per_layer_input")
    return PerLayerInput(
        index,
        Linear(f"{name}.per_layer_input_gate", hidden, size, stays_dense=True),
        settings.act_fn(config, _ACT_FN),
        Linear(f"{name}.per_layer_projection", size, hidden, stays_dense=True),
        _norm(config, f"{name}.post_per_layer_input_norm"),
    )


def _norm(config: Config, name: str, head_size: int | None = None) -> Norm:
    norm = llama.rms_norm(config, name)
    return replace(norm, size=head_size, is_per_head=True) if head_size else norm
