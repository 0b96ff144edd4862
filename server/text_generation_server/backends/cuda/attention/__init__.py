"""Attention from a paged KV cache."""

from text_generation_server.backends.cuda.attention.flash import FlashAttention
from text_generation_server.backends.cuda.attention.paged import TritonAttention
from text_generation_server.backends.cuda.attention.plain import TorchAttention
from text_generation_server.backends.cuda.kernel import AttentionKernel

__all__ = ["ATTENTION_KERNELS", "FlashAttention", "TorchAttention", "TritonAttention"]

ATTENTION_KERNELS: tuple[type[AttentionKernel], ...] = (
    FlashAttention,
    TritonAttention,
    TorchAttention,
)
"""Best first. The last refuses nothing."""
