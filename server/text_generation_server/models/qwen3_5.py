"""Qwen3.5, and Qwen3-Next before it: gated delta nets, with gated attention in every fourth layer.

For text, Qwen3.5's multimodal RoPE is the ordinary one, since its three positions are all equal.
"""

from collections.abc import Callable
from dataclasses import replace

from text_generation_server.backends.specs import DeltaSpec
from text_generation_server.checkpoint import Config, multimodal
from text_generation_server.checkpoint.model_keys import SEPARATE_PROJECTIONS
from text_generation_server.checkpoint.rope import FRACTION, FULL
from text_generation_server.layers import (
    Attention,
    Block,
    ConvKernel,
    Decoder,
    GatedDeltaNet,
    Linear,
    Mixer,
    Mlp,
    MoE,
    MtpHead,
    Norm,
    Residual,
    Rope,
    Vector,
)
from text_generation_server.layers.gated_delta_net import ba_order, qkvz_order
from text_generation_server.models import llama, qwen, settings

_NORM_OFFSET = 1.0
_LINEAR = "linear_attention"
_MAX_HEAD_SIZE = 1024
_MTP_LAYERS = "mtp.layers"


def qwen3_5(config: Config) -> Decoder:
    return _decoder(config, _gated_delta_net, llama.mlp)


def qwen3_5_moe(config: Config) -> Decoder:
    if not config.flag("norm_topk_prob", True):
        raise config.invalid("norm_topk_prob", "true, as in every Qwen3.5")
    return _decoder(config, _gated_delta_net, _moe)


def qwen3_next(config: Config) -> Decoder:
    """Qwen3.5's MoE, with the delta net's projections in two matrices, and maybe dense layers."""

    def mlp(config: Config, index: int) -> Mlp | MoE:
        return _moe(config, index) if qwen.is_sparse(config, index) else llama.mlp(config, index)

    return _decoder(config, _fused_delta_net, mlp)


def _decoder(
    config: Config,
    delta_net: Callable[[Config, int], GatedDeltaNet],
    mlp: Callable[[Config, int], Mlp | MoE],
) -> Decoder:
    rope = settings.rotary(config, fraction_key=FRACTION)

    def layer(index: int) -> Block:
        is_linear = _is_linear(config, index)
        mixer = delta_net(config, index) if is_linear else _gated_attention(config, index, rope)
        return _block(config, f"{llama.LAYERS}.{index}", mixer, mlp(config, index))

    tree = llama.decoder(config, rope, layer, _norm(config, "model.norm"))
    return replace(tree, rename=_rename, mtp=_mtp_head(config, rope, any(tree.walk(MoE))))


def _mtp_head(config: Config, rope: Rope, is_sparse: bool) -> MtpHead:
    """Of several layers only the first is used. Qwen3-Next's config does not mention its head."""
    hidden = config.size("hidden_size")
    attention = _gated_attention(config, 0, rope, _MTP_LAYERS)
    mlp = _moe(config, 0, _MTP_LAYERS) if is_sparse else llama.mlp(config, 0, layers=_MTP_LAYERS)
    return MtpHead(
        "mtp",
        embedding_norm=_norm(config, "mtp.pre_fc_norm_embedding"),
        hidden_norm=_norm(config, "mtp.pre_fc_norm_hidden"),
        projection=Linear("mtp.fc", 2 * hidden, hidden),
        block=_block(config, f"{_MTP_LAYERS}.0", attention, mlp),
        norm=_norm(config, "mtp.norm"),
        tensor_pattern=r"(model\.)?(?P<name>mtp\.(?!layers\.[1-9]).+)",
        is_declared=bool(config.values.get("mtp_num_hidden_layers")),
    )


def _block(config: Config, name: str, mixer: Mixer, mlp: Mlp | MoE) -> Block:
    return Block(
        Residual(_norm(config, f"{name}.input_layernorm"), mixer),
        Residual(_norm(config, f"{name}.post_attention_layernorm"), mlp),
    )


def _norm(config: Config, name: str) -> Norm:
    return replace(llama.rms_norm(config, name), offset=_NORM_OFFSET)


def _is_linear(config: Config, index: int) -> bool:
    is_full = (index + 1) % config.size("full_attention_interval", 4) == 0
    default = FULL if is_full else _LINEAR
    return settings.layer_type(config, index, (FULL, _LINEAR), default) == _LINEAR


def _gated_attention(
    config: Config, index: int, rope: Rope, layers: str = llama.LAYERS
) -> Attention:
    if not config.flag("attn_output_gate", True):
        raise config.invalid("attn_output_gate", "true, since attention is always gated")
    attention = llama.attention(config, index, rope, layers=layers)
    query, *key_and_value = attention.in_proj
    in_proj = (replace(query, out_features=2 * query.out_features), *key_and_value)
    gated = replace(attention, in_proj=in_proj, is_gated=True)
    return gated.with_qk_norm(config.number("rms_norm_eps"), _NORM_OFFSET)


def _gated_delta_net(config: Config, index: int) -> GatedDeltaNet:
    name, hidden = f"model.layers.{index}.linear_attn", config.size("hidden_size")
    spec = DeltaSpec(
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads", maximum=settings.MAX_HEADS),
        key_size=config.size("linear_key_head_dim", maximum=_MAX_HEAD_SIZE),
        value_size=config.size("linear_value_head_dim", maximum=_MAX_HEAD_SIZE),
    )
    heads, values = spec.value_heads, spec.value_heads * spec.value_size
    if heads % spec.key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of {heads} value heads")
    if config.text("output_gate_type", "silu") not in ("silu", "swish"):
        raise config.invalid("output_gate_type", "silu or swish")
    kernel_size = config.size("linear_conv_kernel_dim")
    return GatedDeltaNet(
        name,
        spec,
        in_proj=(
            Linear(f"{name}.in_proj_qkv", hidden, spec.qkv_width),
            Linear(f"{name}.in_proj_z", hidden, values),
            Linear(f"{name}.in_proj_b", hidden, heads, stays_dense=True),
            Linear(f"{name}.in_proj_a", hidden, heads, stays_dense=True),
        ),
        kernel=ConvKernel(f"{name}.conv1d.weight", spec.qkv_width, size=kernel_size),
        act_fn=settings.act_fn(config),
        log_decay_rate=Vector(f"{name}.A_log", heads),
        dt_bias=Vector(f"{name}.dt_bias", heads),
        norm=Norm(f"{name}.norm", spec.value_size, config.number("rms_norm_eps")),
        out_proj=Linear(f"{name}.out_proj", values, hidden),
    )


def _fused_delta_net(config: Config, index: int) -> GatedDeltaNet:
    """Where a GGUF file has the four projections apart, an adapter still names these two."""
    net, hidden = _gated_delta_net(config, index), config.size("hidden_size")
    qkv, z, b, a = (linear.out_features for linear in net.in_proj)
    qkvz = Linear(f"{net.name}.in_proj_qkvz", hidden, qkv + z)
    ba = Linear(f"{net.name}.in_proj_ba", hidden, b + a, stays_dense=True)
    if not config.flag(SEPARATE_PROJECTIONS, False):
        return replace(net, in_proj=(qkvz, ba))
    parts = (
        *qkvz.split(qkvz_order(net.spec), in_proj_qkv=qkv, in_proj_z=z),
        *ba.split(ba_order(net.spec), in_proj_b=b, in_proj_a=a),
    )
    return replace(net, in_proj=parts)


def _moe(config: Config, index: int, layers: str = llama.LAYERS) -> MoE:
    name, size = f"{layers}.{index}.mlp", config.size("shared_expert_intermediate_size")
    hidden = config.size("hidden_size")
    return replace(
        qwen.moe(config, index, config.flag("norm_topk_prob", True), layers),
        shared_expert=llama.gated_mlp(config, f"{name}.shared_expert", size),
        shared_gate=Linear(f"{name}.shared_expert_gate", hidden, 1, stays_dense=True),
    )


def _rename(stored: str) -> str | None:
    """Leaves out the MTP head, which names its own tensors.

    transformers saves a language model that it took from a multimodal one under the old names.
    """
    is_mtp = stored.removeprefix("model.").startswith("mtp.")
    return None if is_mtp else multimodal.text_name(stored)
