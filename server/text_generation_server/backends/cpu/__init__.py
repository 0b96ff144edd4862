"""Native vector kernels, recorded once and replayed by a pool of threads."""

from text_generation_server.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
