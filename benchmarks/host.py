"""Facts about the machine: its processor and its memory."""

import functools
import platform
import re
import sys
from pathlib import Path

import psutil

from benchmarks.commands import run


def cpu_model() -> str:
    return _cpuinfo("model name") or platform.machine()


def cpu_flags() -> list[str]:
    return sorted((_cpuinfo("flags") or _cpuinfo("Features")).split())


def peak_memory(process: psutil.Process) -> int:
    """The process's peak resident bytes."""
    return _peak_memory(Path(f"/proc/{process.pid}/status").read_text())


@functools.cache
def bare_torch_memory() -> int:
    script = "import torch; print(open('/proc/self/status').read())"
    return _peak_memory(run(sys.executable, "-c", script))


def _peak_memory(status: str) -> int:
    return int(_field(status, "VmHWM").removesuffix("kB")) * 1024


def _cpuinfo(name: str) -> str:
    return _field(Path("/proc/cpuinfo").read_text(), name)


def _field(text: str, name: str) -> str:
    """The value of the first `name: value` line, or an empty string."""
    match = re.search(rf"^{name}\s*:(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""
