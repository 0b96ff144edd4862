"""Triton kernels and CUDA graphs; flash-attn and exllamav2 where they are installed."""

import os

# The kernels count on fused multiply-adds, which Triton stops making by default in version 3.10.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
