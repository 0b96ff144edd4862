"""Looking tokens up in a quantized embedding table, which stays packed on the device."""

from text_generation_server.backends.cuda.embedding.kernels import TorchEmbedding, TritonEmbedding

EMBEDDING_KERNELS = (TritonEmbedding, TorchEmbedding)
"""The best comes first, and the last refuses nothing."""
