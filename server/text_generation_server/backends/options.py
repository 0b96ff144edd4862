"""The flags that choose a backend and configure it."""

from dataclasses import dataclass

from text_generation_server.utils.flags import FLAGS


@dataclass(frozen=True)
class BackendOptions:
    """Each field is a flag in `utils/flags.json`. None leaves the choice to the backend."""

    name: str | None = None
    dtype: str | None = None
    threads: int | None = None
    kv_cache_dtype: str | None = None
    cuda_graphs: tuple[int, ...] | None = None
    """The decode batch sizes to capture, and no others. Empty turns graphs off."""
    cuda_memory_fraction: float = float(FLAGS["cuda-memory-fraction"].default)
    matrix_kernel: str | None = None
    attention_kernel: str | None = None


@dataclass(frozen=True)
class WeightCacheOptions:
    directory: str | None = None
    size_gib: float = float(FLAGS["weight-cache-size"].default)
    """0 turns the cache off."""


@dataclass(frozen=True)
class DiskCacheOptions:
    """The flags of the prefix cache on disk, which is off without a directory."""

    directory: str | None = None
    size_gib: float = float(FLAGS["prefix-cache-size"].default)
