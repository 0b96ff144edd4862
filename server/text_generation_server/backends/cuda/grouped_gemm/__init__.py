"""Grouped GEMM, in which each row is multiplied by the weights of its own expert or adapter."""

from text_generation_server.backends.cuda.grouped_gemm.torch_kernel import TorchGroupedGemm
from text_generation_server.backends.cuda.grouped_gemm.triton_kernel import TritonGroupedGemm

GROUPED_GEMM_KERNELS = (TritonGroupedGemm, TorchGroupedGemm)
"""The best comes first, and the last refuses nothing."""
