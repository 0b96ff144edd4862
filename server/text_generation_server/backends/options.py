"""The operator's choices about what computes, and how."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendOptions:
    """Each field is a flag of the launcher. None leaves the choice to the backend."""

    name: str | None = None
    dtype: str | None = None
    threads: int | None = None
    kv_cache_dtype: str | None = None
    cuda_graphs: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    """The batch sizes to capture. Empty turns graphs off."""
    cuda_memory_fraction: float = 1.0
    matrix_kernel: str | None = None
    attention_kernel: str | None = None
