"""The first three generations of Gemma, each as its difference from the one before."""

import math
from collections.abc import Callable
from dataclasses import replace

from text_generation_server.checkpoint import Config
from text_generation_server.layers import Attention, Block, Decoder, Norm, Residual, Rope
from text_generation_server.models import llama, settings

_NORM_OFFSET = 1.0


def gemma(config: Config) -> Decoder:
    """Llama with scaled embeddings, and norms that multiply by `1 + weight`."""
    rope, act_fn = settings.rotary(config), settings.act_fn(config)
    if act_fn == "gelu":  # The first releases say "gelu" but mean its tanh approximation.
        act_fn = "gelu_tanh"

    def layer(index: int) -> Block:
        attention, mlp = llama.attention(config, index, rope), llama.mlp(config, index, act_fn)
        return Block(
            Residual(_norm(config, index, "input"), attention),
            Residual(_norm(config, index, "post_attention"), mlp),
        )

    return _decoder(config, rope, layer)


def gemma2(config: Config) -> Decoder:
    """Adds a norm after each branch, soft caps, and a sliding window in every other layer."""
    rope, cap = settings.rotary(config), config.optional_number("attn_logit_softcapping") or None

    def attention(index: int) -> Attention:
        layer = llama.attention(config, index, rope, settings.window(config, index, index % 2 == 0))
        return replace(layer, spec=replace(layer.spec, soft_cap=cap))

    return _with_post_norms(config, rope, attention)


def gemma3(config: Config) -> Decoder:
    """Replaces attention's soft cap with QK-norm. Most layers slide, and have their own RoPE.

    The tokens of an image see one another in every layer.
    """
    full = settings.rotary(config)
    sliding = settings.rotary(config, "sliding_attention", theta_key="rope_local_base_freq")

    def attention(index: int) -> Attention:
        by_pattern = (index + 1) % config.size("sliding_window_pattern", 6) > 0
        rope = sliding if settings.is_sliding(config, index, by_pattern) else full
        layer = llama.attention(config, index, rope, settings.window(config, index, by_pattern))
        layer = replace(layer, spec=replace(layer.spec, allows_bidirectional=True))
        return layer.with_qk_norm(config.number("rms_norm_eps"), _NORM_OFFSET)

    return _with_post_norms(config, full, attention)


def _with_post_norms(config: Config, rope: Rope, attention: Callable[[int], Attention]) -> Decoder:
    scale = config.size("query_pre_attn_scalar") ** -0.5
    act_fn = settings.act_fn(config, "hidden_activation")

    def layer(index: int) -> Block:
        unscaled = attention(index)
        return Block(
            Residual(
                _norm(config, index, "input"),
                replace(unscaled, spec=replace(unscaled.spec, scale=scale)),
                _norm(config, index, "post_attention"),
            ),
            Residual(
                _norm(config, index, "pre_feedforward"),
                llama.mlp(config, index, act_fn),
                _norm(config, index, "post_feedforward"),
            ),
        )

    cap = config.optional_number("final_logit_softcapping")
    return replace(_decoder(config, rope, layer), logit_cap=cap)


def _decoder(config: Config, rope: Rope, layer: Callable[[int], Block]) -> Decoder:
    decoder = llama.decoder(config, rope, layer)
    embedding = replace(decoder.embedding, scale=math.sqrt(decoder.embedding.width))
    return replace(decoder, embedding=embedding, norm=replace(decoder.norm, offset=_NORM_OFFSET))


def _norm(config: Config, index: int, position: str) -> Norm:
    norm = llama.rms_norm(config, f"model.layers.{index}.{position}_layernorm")
    return replace(norm, offset=_NORM_OFFSET)
