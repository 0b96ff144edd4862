"""Products in which each row has its own choice of weights: experts and adapters."""

from text_generation_server.backends.cuda.routed.base import RoutedKernel
from text_generation_server.backends.cuda.routed.grouped import TritonRoutedKernel
from text_generation_server.backends.cuda.routed.plain import TorchRoutedKernel

ROUTED_KERNELS: tuple[type[RoutedKernel], ...] = (TritonRoutedKernel, TorchRoutedKernel)
"""Best first. The last refuses nothing."""
