"""The operations that models are written against, and the backends that provide them.

Importing this package does not import torch, and only the chosen backend's kernels are imported.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from loguru import logger

from text_generation_server.backends.cache import QUANTIZED_BITS
from text_generation_server.backends.options import BackendOptions
from text_generation_server.utils.errors import UserError

if TYPE_CHECKING:
    from text_generation_server.backends.base import Backend
    from text_generation_server.distributed.group import Group

__all__ = ["BackendOptions", "create_backend"]


def create_backend(options: BackendOptions, group: Group | None = None) -> Backend:
    from text_generation_server.distributed.group import ALONE

    name, group = options.name or _default_name(), group or ALONE
    group.require_same("their backend", name, "give each shard a GPU, or set --backend cpu")
    match name:
        case "cuda":
            from text_generation_server.backends.cuda.backend import CudaBackend

            return CudaBackend(options, group)
        case "cpu":
            from text_generation_server.backends.cpu import CpuBackend

            _refuse_cuda_options(name, options)
            return CpuBackend(
                options.dtype or "float16",
                options.threads,
                group=group,
                kv_cache_dtype=options.kv_cache_dtype,
            )
        case "reference":
            from text_generation_server.backends.reference import ReferenceBackend
            from text_generation_server.distributed.numa import claim_cores

            _refuse_cuda_options(name, options)
            share = claim_cores(group.info, options.threads)
            is_alone = group.info.local_world_size == 1
            threads = options.threads or (None if is_alone else share.most_threads)
            return ReferenceBackend(
                options.dtype or "float32", threads, group, options.kv_cache_dtype
            )
        case _:
            raise UserError(f"There is no backend named {name!r}; use cuda, cpu or reference")


def _default_name() -> str:
    from text_generation_server.backends.cuda import devices

    if not devices.has_gpu():
        logger.info("torch finds no NVIDIA GPU, so the backend is cpu")
        return "cpu"
    if mismatch := devices.architecture_mismatch():
        logger.warning(f"{mismatch}, so the backend is cpu; install a torch that supports the GPU")
        return "cpu"
    logger.info("Found a GPU, so the backend is cuda; --backend cpu leaves it alone")
    return "cuda"


def _refuse_cuda_options(name: str, options: BackendOptions) -> None:
    if options.kv_cache_dtype not in (None, *QUANTIZED_BITS):
        raise UserError(
            f"--kv-cache-dtype {options.kv_cache_dtype} needs the cuda backend, but this is the "
            f"{name} one; use {' or '.join(QUANTIZED_BITS)}, or serve on a GPU"
        )
    for flag, value in (
        ("--matrix-kernel", options.matrix_kernel),
        ("--attention-kernel", options.attention_kernel),
    ):
        if value is not None:
            raise UserError(
                f"{flag} {value} needs the cuda backend, but this is the {name} one; "
                "leave the flag out, or serve on a GPU"
            )
    # These two are only logged: deployments set them on every machine, and they change no answer.
    for flag, changed in (
        ("--cuda-graphs", options.cuda_graphs is not None),
        ("--cuda-memory-fraction", options.cuda_memory_fraction != 1),
    ):
        if changed:
            logger.info(f"{flag} has no effect on the {name} backend")
