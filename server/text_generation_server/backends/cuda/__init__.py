"""Triton kernels and CUDA graphs; flash-attn and exllamav2 where they are installed."""
