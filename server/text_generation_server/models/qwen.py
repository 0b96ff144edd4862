"""Qwen2, which may have sliding windows in its later layers, and Qwen3, which adds QK-norm."""

from text_generation_server.checkpoint import Config
from text_generation_server.layers import Block, Decoder, Linear, MoE
from text_generation_server.models import llama, settings


def qwen2(config: Config, qk_norm: bool = False) -> Decoder:
    rope = settings.rotary(config)

    def layer(index: int) -> Block:
        attention = llama.attention(config, index, rope, _window(config, index))
        if qk_norm:
            attention = attention.with_qk_norm(config.number("rms_norm_eps"))
        return llama.block(config, index, attention, llama.mlp(config, index))

    return llama.decoder(config, rope, layer)


def qwen3(config: Config) -> Decoder:
    return qwen2(config, qk_norm=True)


def qwen3_moe(config: Config) -> Decoder:
    rope = settings.rotary(config)
    window = settings.sliding_window(config) if config.flag("use_sliding_window") else None

    def layer(index: int) -> Block:
        attention = llama.attention(config, index, rope, window)
        attention = attention.with_qk_norm(config.number("rms_norm_eps"))
        if not is_sparse(config, index):
            return llama.block(config, index, attention, llama.mlp(config, index))
        experts = moe(config, index, config.flag("norm_topk_prob"))
        return llama.block(config, index, attention, experts)

    return llama.decoder(config, rope, layer)


def _window(config: Config, index: int) -> int | None:
    if not config.flag("use_sliding_window"):
        return None
    return settings.window(config, index, index >= config.integer("max_window_layers"))


def is_sparse(config: Config, index: int) -> bool:
    dense = config.numbers("mlp_only_layers") if "mlp_only_layers" in config else []
    return index not in dense and (index + 1) % config.size("decoder_sparse_step") == 0


def moe(config: Config, index: int, renormalize: bool, layers: str = llama.LAYERS) -> MoE:
    name, size = f"{layers}.{index}.mlp", config.size("moe_intermediate_size")
    # transformers 5 saves `num_experts` as `num_local_experts`.
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    count = config.size(key, maximum=settings.MAX_EXPERTS)
    return MoE(
        Linear(f"{name}.gate", config.size("hidden_size"), count),
        settings.routing(config, count, renormalize),
        tuple(llama.gated_mlp(config, f"{name}.experts.{expert}", size) for expert in range(count)),
    )
