"""Compiles Triton kernels ahead of their first launch, and reads what they take of a GPU."""

import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton

from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.utils.progress import track

INTERPRETED: bool = triton.knobs.runtime.interpret
"""The interpreter compiles nothing."""

_REGISTERS = 65536
"""Every multiprocessor since compute capability 5.0 has this many."""
_REGISTER_GRANULARITY = 8
_WARP_THREADS = 32
_DRIVER_SHARED_BYTES = 1024
"""From compute capability 8.0 on, the driver takes this much shared memory for each program."""


def compile_in_parallel(task: str, warm_ups: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each of `warm_ups` calls a kernel's `warmup`. The result has their binaries, in order.

    Threads are enough, because the compiler releases the GIL.
    """
    # `result` raises a failure. If leaving the mode raised it too, Triton 3.6 would stay in the
    # mode, and fail every later compilation.
    with (
        _gc_disabled(),
        ThreadPoolExecutor() as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        started = [warm_up() for warm_up in warm_ups]
        # A kernel that this process has compiled before comes back at once, and not as a future.
        return [
            each.result() if isinstance(each, triton.FutureKernel) else each
            for each in track(task, started)
        ]


def occupancy(binary: Any, target: Target) -> int:
    """How many of the binary's programs fit in a multiprocessor's registers and shared memory."""
    binary._init_handles()  # Only the driver knows the registers, once it has loaded the binary.
    registers = binary.n_regs + -binary.n_regs % _REGISTER_GRANULARITY
    by_registers = _REGISTERS // (registers * _WARP_THREADS * binary.metadata.num_warps)
    by_memory = target.shared_memory // (binary.metadata.shared + _DRIVER_SHARED_BYTES)
    return int(max(min(by_registers, by_memory), 1))


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Triton parses its kernels as it compiles them, and `ast.parse` is not thread-safe in 3.11.

    It fails if another thread parses in the middle of it, which only a collection can allow.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
