"""The operations that treat each token by itself: norms, activations, RoPE and the cache write."""

from text_generation_server.backends.cuda.elementwise.torch_kernel import TorchElementwise
from text_generation_server.backends.cuda.elementwise.triton_kernel import TritonElementwise

ELEMENTWISE_KERNELS = (TritonElementwise, TorchElementwise)
"""The best comes first."""
