"""DeepSeek-V3: latent attention, and many small experts beside a shared one, routed by sigmoids."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from text_generation_server.backends.specs import AttentionSpec, RoutingSpec
from text_generation_server.checkpoint import Config
from text_generation_server.checkpoint.model_keys import SPLIT_KV_B
from text_generation_server.layers import (
    Block,
    Decoder,
    KvUpProjection,
    LatentAttention,
    Linear,
    Mixer,
    MoE,
    MtpHead,
    Norm,
    Rope,
    Vector,
)
from text_generation_server.models import llama, settings

_LATENT_EPSILON = 1e-6
"""The latents' norms have this, whatever `rms_norm_eps` is."""

# transformers assumes these values, and the code in the models' own repositories reads them.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def deepseek_v3(config: Config) -> Decoder:
    """GLM-4.7-Flash (`glm4_moe_lite`) and Kimi K2 are the same but for their sizes."""
    rope = replace(settings.rotary(config), head_size=config.size("qk_rope_head_dim"))
    if rope.head_size % 2:
        raise config.invalid("qk_rope_head_dim", "even")
    return decoder(config, rope, lambda index: _latent_attention(config, index, rope))


def decoder(config: Config, rope: Rope, attention: Callable[[int], Mixer]) -> Decoder:
    def block(index: int, is_sparse: bool) -> Block:
        mlp = _moe(config, index) if is_sparse else llama.mlp(config, index)
        return llama.block(config, index, attention(index), mlp)

    tree = llama.decoder(config, rope, lambda index: block(index, _is_sparse(config, index)))
    mtp_layers = config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 0))
    first = len(tree.blocks)
    if mtp_layers <= 0:
        return tree
    head = _mtp_head(config, first, block(first, _is_sparse(config, first - 1)))
    return replace(tree, rename=_WithoutLayers(range(first, first + mtp_layers)), mtp=head)


def _mtp_head(config: Config, index: int, block: Block) -> MtpHead:
    """The layer after the model's last. Its copies of the embeddings and LM head are not read."""
    name, hidden = f"model.layers.{index}", config.size("hidden_size")
    return MtpHead(
        name,
        embedding_norm=llama.rms_norm(config, f"{name}.enorm"),
        hidden_norm=llama.rms_norm(config, f"{name}.hnorm"),
        projection=Linear(f"{name}.eh_proj", 2 * hidden, hidden),
        block=block,
        norm=llama.rms_norm(config, f"{name}.shared_head.norm"),
        tensor_pattern=rf"(?P<name>{re.escape(name)}\.(?!embed_tokens\.|shared_head\.head\.).+)",
    )


def _latent_attention(config: Config, index: int, rope: Rope) -> LatentAttention:
    name, hidden = f"model.layers.{index}.self_attn", config.size("hidden_size")
    heads = config.size("num_attention_heads", maximum=settings.MAX_HEADS)
    latent, nope, value = map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    query_size, key_size = nope + rope.head_size, latent + rope.head_size

    query, query_up = Linear(f"{name}.q_proj", hidden, heads * query_size), None
    if "q_lora_rank" in config:
        rank = config.size("q_lora_rank")
        query = Linear(f"{name}.q_a_proj", hidden, rank)
        norm = Norm(f"{name}.q_a_layernorm", rank, _LATENT_EPSILON)
        query_up = norm, Linear(f"{name}.q_b_proj", rank, heads * query_size)

    whole = Linear(f"{name}.kv_b_proj", latent, heads * (nope + value), stays_dense=True)
    kv_up = KvUpProjection(whole, nope, value)
    if config.flag(SPLIT_KV_B, False):
        keys = Linear(f"{name}.k_b_proj", nope, heads * latent, stays_dense=True)
        values = Linear(f"{name}.v_b_proj", latent, heads * value, stays_dense=True)
        kv_up = replace(kv_up, stored_apart=(keys, values))

    scale = _mscale(rope) ** 2 / math.sqrt(query_size)
    return LatentAttention(
        name,
        AttentionSpec(heads, 1, key_size, scale, latent_size=latent),
        rope,
        is_rope_interleaved=config.flag("rope_interleave"),
        in_proj=(query, Linear(f"{name}.kv_a_proj_with_mqa", hidden, key_size)),
        query_up=query_up,
        kv_norm=Norm(f"{name}.kv_a_layernorm", latent, _LATENT_EPSILON),
        kv_up=kv_up,
        out_proj=Linear(f"{name}.o_proj", heads * value, hidden),
    )


def _mscale(rope: Rope) -> float:
    """YaRN's factor for whole queries and keys. RoPE's own reaches only their rotated part."""
    weight = rope.parameters.number("mscale_all_dim", 0)
    if rope.rope_type == "default" or not weight:
        return 1
    return rope.yarn_mscale(weight)


def _is_sparse(config: Config, index: int) -> bool:
    types = config.texts("mlp_layer_types")
    if types is None:
        return index >= config.integer("first_k_dense_replace", 1)
    if index >= len(types) or types[index] not in ("dense", "sparse"):
        raise config.invalid("mlp_layer_types", "dense or sparse for each layer")
    return types[index] == "sparse"


def _moe(config: Config, index: int) -> MoE:
    name, size = f"model.layers.{index}.mlp", config.size("moe_intermediate_size")
    count = config.size("n_routed_experts", maximum=settings.MAX_EXPERTS)
    shared_expert = None
    if config.integer("n_shared_experts"):  # Several shared experts are one wider MLP.
        shared_size = size * config.size("n_shared_experts")
        shared_expert = llama.gated_mlp(config, f"{name}.shared_experts", shared_size)
    return MoE(
        Linear(f"{name}.gate", config.size("hidden_size"), count),
        _routing(config, count),
        tuple(llama.gated_mlp(config, f"{name}.experts.{expert}", size) for expert in range(count)),
        selection_bias=Vector(f"{name}.gate.e_score_correction_bias", count),
        shared_expert=shared_expert,
    )


def _routing(config: Config, experts: int) -> RoutingSpec:
    for key, value in _ASSUMED.items():
        if key in config and config.values[key] != value:
            raise config.invalid(key, f"{value}; no other is supported")
    groups = config.size("n_group")
    if experts % groups or (groups > 1 and experts < 2 * groups):
        raise config.invalid("n_group", f"a count that divides {experts} experts into two or more")
    top_groups = config.size("topk_group", maximum=groups)
    candidates = experts // groups * top_groups
    return settings.routing(config, candidates, config.flag("norm_topk_prob"))._replace(
        scoring="sigmoid",
        groups=groups,
        top_groups=top_groups,
        scale=config.number("routed_scaling_factor"),
    )


@dataclass(frozen=True)
class _WithoutLayers:
    """Leaves out the MTP layers, which follow the model's. The head names its own tensors."""

    layers: range

    def __call__(self, name: str) -> str | None:
        match = re.match(r"model\.layers\.(\d{1,4})\.", name)
        return None if match and int(match[1]) in self.layers else name
