"""Compiles Triton kernels for real GPUs, on a machine that has none.

    def launch_everything(capability):  # At the top level of a test module.
        kernel[grid](torch.empty(...), ...)

    def test_it_compiles():
        assert compile_launches(launch_everything, capabilities=[(8, 9)])

The function runs once for each architecture, in a process without the interpreter. Its launches,
on CPU or meta tensors, go through Triton's own specialization and disk cache, and stop short of
running.
"""

from pathlib import Path
from typing import NamedTuple

from sass import read_binary
from uninterpreted import ByName, call_uninterpreted

SHARED_MEMORY = {
    (7, 5): 64 * 1024,
    (8, 0): 163 * 1024,
    (8, 6): 99 * 1024,
    (8, 9): 99 * 1024,
    (9, 0): 227 * 1024,
}
"""The most that one block may use, by compute capability."""


class Launch(NamedTuple):
    name: str
    capability: tuple[int, int]
    binary: str
    """A hash. Two launches with the same one need one compilation between them."""
    shared_memory: int
    phase: object
    """What the function last yielded, if it is a generator: a label such as "warm-up"."""


def compile_launches(function, *arguments, capabilities):
    """The launches of `function(capability, *arguments)`, all compiled and checked to fit."""
    launches = call_uninterpreted(_compile, ByName(function), arguments, capabilities)
    too_large = [it for it in launches if it.shared_memory > SHARED_MEMORY[it.capability]]
    assert not too_large, f"these need more shared memory than there is: {too_large}"
    return launches


def machine_code(launch):
    """The launch's binary, from Triton's disk cache."""
    from triton.runtime.cache import get_cache_manager

    path = get_cache_manager(launch.binary).get_file(f"{launch.name}.cubin")
    return read_binary(Path(path).read_bytes())


class AbsentGpu:
    """As much of a driver as Triton consults before it compiles."""

    def __init__(self, capability):
        self._architecture = 10 * capability[0] + capability[1]

    def get_current_device(self):
        return self._architecture  # Triton keeps a target and its binaries for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._architecture, 32)


def _compile(function, arguments, capabilities):
    import triton

    launches, kernels = [], []
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))
        return kernels[-1]

    def collect(capability, phase):
        for kernel in kernels:
            done = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
            launches.append(Launch(done.name, capability, done.hash, done.metadata.shared, phase))
        kernels.clear()

    triton.JITFunction.run = compile_only
    for capability in capabilities:
        triton.runtime.driver.set_active(AbsentGpu(capability))
        phase = None
        for next_phase in function(capability, *arguments) or ():
            collect(capability, phase)
            phase = next_phase
        collect(capability, phase)
    return launches
