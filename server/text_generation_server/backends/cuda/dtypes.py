"""The types of the activations, of the KV cache and of all-reduces."""

import torch
from loguru import logger

from text_generation_server.backends.cuda.devices import Gpu, Interpreter
from text_generation_server.backends.options import BackendOptions
from text_generation_server.utils.errors import UserError

_CACHE_DTYPES = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# With fewer values an all-reduce is bound by latency, to which two conversions would only add.
_FEWEST_NARROWED = 2**16


def choose_dtype(options: BackendOptions, device: Gpu | Interpreter) -> str:
    """float16 is never the default, because the activations of Gemma2 and Qwen2 overflow it."""
    major, minor = device.capability
    has_bfloat16 = major >= 8
    if options.dtype == "bfloat16" and not has_bfloat16:
        raise UserError(
            f"bfloat16 needs compute capability 8.0, and this GPU has {major}.{minor}; "
            "use --dtype float16 or float32"
        )
    if options.dtype is not None:
        return options.dtype
    if options.matrix_kernel == "exllamav2":
        logger.warning("exllamav2 computes only in float16, which some models overflow")
        return "float16"
    if isinstance(device, Interpreter):
        logger.info("Triton's interpreter cannot multiply in bfloat16, so the dtype is float32")
        return "float32"
    if not has_bfloat16:
        logger.warning(
            "This GPU lacks bfloat16, so the dtype is float32; --dtype float16 is much faster, "
            "but some models overflow it"
        )
        return "float32"
    return "bfloat16"


def choose_cache_dtype(options: BackendOptions) -> torch.dtype | None:
    """Returns None if the cache has the activations' type."""
    if options.kv_cache_dtype is None:
        return None
    if options.kv_cache_dtype not in _CACHE_DTYPES:
        raise UserError(
            f"--kv-cache-dtype is {options.kv_cache_dtype!r}, which the cuda backend lacks; "
            f"use {' or '.join(_CACHE_DTYPES)}, or --backend cpu"
        )
    return _CACHE_DTYPES[options.kv_cache_dtype]


def all_reduce_dtype(dtype: torch.dtype, num_values: int) -> torch.dtype:
    """The type in which shards sum their float32 terms, for activations of `dtype`.

    bfloat16 has float32's range. A float16 model keeps float32, because the residual stream's terms
    can overflow float16, and bfloat16 would drop the precision that it was chosen for.
    """
    is_narrowed = dtype == torch.bfloat16 and num_values >= _FEWEST_NARROWED
    return torch.bfloat16 if is_narrowed else torch.float32
