"""The operations that treat each token by itself: norms, activations, rotary and cache writes."""

from text_generation_server.backends.cuda.rowwise.base import RowKernels
from text_generation_server.backends.cuda.rowwise.fused import TritonRowKernels
from text_generation_server.backends.cuda.rowwise.plain import TorchRowKernels

__all__ = ["ROW_KERNELS", "RowKernels", "TorchRowKernels", "TritonRowKernels"]

ROW_KERNELS: tuple[type[RowKernels], ...] = (TritonRowKernels, TorchRowKernels)
"""Best first."""
