"""The machine that the kit runs on. `python -m benchmarks.gpu_kit.machine` prints it as JSON."""

import json
import platform
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version

from benchmarks.commands import BenchmarkError, last_lines

_PROBE_SECONDS = 90


@dataclass(frozen=True)
class Machine:
    gpu: str | None
    cores: int
    python: str
    torch: str
    triton: str

    def __str__(self) -> str:
        return (
            f"{self.gpu or 'no GPU'}, {self.cores} cores, Python {self.python}, "
            f"torch {self.torch}, Triton {self.triton}"
        )


def probe() -> Machine:
    """Asks a child process, so that this one holds no memory on the GPU, and cannot hang in it."""
    command = [sys.executable, "-m", __name__]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise BenchmarkError(
            f"torch did not start in {_PROBE_SECONDS} s; see whether nvidia-smi answers"
        ) from None
    if result.returncode:
        raise BenchmarkError(
            f"{sys.executable} cannot run the kit; set PYTHON to one that has torch and Triton:\n"
            + last_lines(result.stderr)
        )
    return Machine(**json.loads(result.stdout.splitlines()[-1]))


def _describe() -> Machine:
    import torch

    from text_generation_server._kernels import usable_cores

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    python = platform.python_version()
    return Machine(gpu, usable_cores(), python, torch.__version__, version("triton"))


if __name__ == "__main__":
    print(json.dumps(asdict(_describe())))
