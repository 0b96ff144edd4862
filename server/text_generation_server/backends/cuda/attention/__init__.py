"""Attention over a paged KV cache."""

from text_generation_server.backends.cuda.attention.flash_kernel import FlashAttention
from text_generation_server.backends.cuda.attention.torch_kernel import TorchAttention
from text_generation_server.backends.cuda.attention.triton_kernel import TritonAttention

ATTENTION_KERNELS = (TritonAttention, FlashAttention, TorchAttention)
"""The best comes first, and the last refuses nothing."""
