"""The GPU, and the CPU in its place under Triton's interpreter.

Every call into `torch.cuda` is in this file. All work goes to the default stream, which the threads
share, so it runs in the order queued.
"""

import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from text_generation_server.backends import host_memory
from text_generation_server.backends.device import Device
from text_generation_server.utils.errors import UserError

Pass = Callable[[], Tensor]

Capture = Callable[[Pass], Pass]
"""Records a pass as a graph. The result replays it, into the same tensor every time."""

# This is kept free for fragmentation, and for what torch's allocator misses, such as kernel code.
_SPARE_BYTES = 256 * 2**20
_SPARE_SHARE = 0.02


class Gpu(Device):
    def __init__(self, memory_fraction: float) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.name: str = properties.name
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_memory: int = properties.shared_memory_per_multiprocessor
        self._allowed_bytes = int(properties.total_memory * memory_fraction)
        torch.cuda.set_per_process_memory_fraction(float(memory_fraction), self.torch_device)

    def upload(self, tensor: Tensor) -> Tensor:
        # torch reuses a pinned block only once the copies queued from it have run. A staging
        # buffer of our own would be overwritten by the next step while this one still waits.
        return tensor.pin_memory().to(self.torch_device, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [
            torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True)
            for t in tensors
        ]
        copied = torch.cuda.current_stream(self.torch_device).record_event()

        def wait() -> list[Tensor]:
            copied.synchronize()
            return copies

        return wait

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def free_bytes(self) -> int:
        on_card, _ = torch.cuda.mem_get_info(self.torch_device)
        free = min(on_card, self._allowed_bytes - torch.cuda.memory_reserved(self.torch_device))
        return max(free - _SPARE_BYTES - int(self._allowed_bytes * _SPARE_SHARE), 0)

    def release_unused(self) -> None:
        gc.collect()
        self.synchronize()
        torch.cuda.empty_cache()

    def graph_capture(self) -> Capture | None:
        """The graphs share a memory pool, so a result lasts only until any of them replays."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]

        def capture(run: Pass) -> Pass:
            graph = torch.cuda.CUDAGraph()
            self.synchronize()
            # `torch.cuda.graph` is avoided, since it stays on its side stream if a capture fails.
            with torch.cuda.stream(stream):
                run()  # Compiles, and gives cuBLAS its workspace for this stream.
                with _waiting_forbidden():
                    run()  # A sync raises cleanly here, where it would corrupt a capture.
                self.synchronize()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    output = run()
                finally:
                    graph.capture_end()

            def replay() -> Tensor:
                graph.replay()
                return output

            return replay

        return capture


class Interpreter(Device):
    name = "the CPU, in Triton's interpreter"
    torch_device = torch.device("cpu")
    is_simulated = True
    capability = (8, 0)
    multiprocessors = 4
    shared_memory = 0

    def __init__(self, memory_fraction: float) -> None:
        self._memory_fraction = memory_fraction

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.clone() for tensor in tensors]
        return lambda: copies

    def synchronize(self) -> None:
        """Work has run by the time that it is queued."""

    def free_bytes(self) -> int:
        # The other half is for everything else on the machine.
        return int(host_memory.free_bytes() / 2 * self._memory_fraction)

    def release_unused(self) -> None:
        """torch keeps no main memory for reuse."""

    def graph_capture(self) -> Capture | None:
        return None


def find_device(memory_fraction: float) -> Gpu | Interpreter:
    if not 0 < memory_fraction <= 1:
        raise UserError(
            f"--cuda-memory-fraction is {memory_fraction}; give a share above 0 and at most 1"
        )
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        return Interpreter(memory_fraction)
    if not has_gpu():
        raise UserError(
            f"The cuda backend needs an NVIDIA GPU, and torch {torch.__version__} finds none; "
            "check the driver and CUDA_VISIBLE_DEVICES, or use --backend cpu"
        )
    if mismatch := architecture_mismatch():
        raise UserError(f"{mismatch}; install a torch that supports it, or use --backend cpu")
    return Gpu(memory_fraction)


def has_gpu() -> bool:
    return bool(torch.version.cuda) and torch.cuda.is_available()


def architecture_mismatch() -> str | None:
    """Why torch's kernels cannot run on the GPU, or None if they can."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    built = torch.cuda.get_arch_list()
    # A build that does not list its architectures is given the benefit of the doubt.
    if not built or any(_runs_on(name, (gpu.major, gpu.minor)) for name in built):
        return None
    return (
        f"The GPU ({gpu.name}) is sm_{gpu.major}{gpu.minor}, but torch {torch.__version__} was "
        f"built for {', '.join(built)}"
    )


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """A binary (sm_86) runs on later GPUs of its major version, and PTX (compute_86) on any later.

    The suffix "a" ties either to one capability, and "f" to one major version.
    """
    if not (parts := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)):
        return False
    kind, major, minor, suffix = parts.groups()
    oldest = (int(major), int(minor))
    if suffix == "a":
        return capability == oldest
    is_portable = kind == "compute" and not suffix
    return capability >= oldest and (is_portable or capability[0] == oldest[0])


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
