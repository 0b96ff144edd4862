"""Facts about the machine: its processor and its memory."""

import functools
import hashlib
import platform
import re
import shutil
import sys
from pathlib import Path

import psutil

from benchmarks import cache
from benchmarks.commands import program, run

_CRATE = Path(__file__).parent / "client"
_PROBE_SOURCE = _CRATE / "examples" / "read-bandwidth.rs"


def cpu_model() -> str:
    return _cpuinfo("model name") or platform.machine()


def cpu_flags() -> list[str]:
    return sorted((_cpuinfo("flags") or _cpuinfo("Features")).split())


def read_bandwidth(threads: int) -> float:
    """Measures the memory's read bandwidth, in bytes a second."""
    version = hashlib.sha256(_PROBE_SOURCE.read_bytes()).hexdigest()[:12]
    probe = cache.cached(f"probe/{platform.machine()}-{version}", _build_probe)
    return float(run(probe, threads))


def peak_memory(process: psutil.Process) -> int:
    """The process's peak resident bytes."""
    return _peak_memory(Path(f"/proc/{process.pid}/status").read_text())


@functools.cache
def bare_torch_memory() -> int:
    script = "import torch; print(open('/proc/self/status').read())"
    return _peak_memory(run(sys.executable, "-c", script))


def _peak_memory(status: str) -> int:
    return int(_field(status, "VmHWM").removesuffix("kB")) * 1024


def _build_probe(output: Path) -> None:
    """The probe is an example of the client's crate, so that the wheel does not ship it."""
    target = cache.root() / "target"
    run(
        *(program("cargo"), "build", "--release", "--example", _PROBE_SOURCE.stem),
        *("--manifest-path", _CRATE / "Cargo.toml", "--target-dir", target),
    )
    shutil.copy(target / "release" / "examples" / _PROBE_SOURCE.stem, output)


def _cpuinfo(name: str) -> str:
    return _field(Path("/proc/cpuinfo").read_text(), name)


def _field(text: str, name: str) -> str:
    """The value of the first `name: value` line, or an empty string."""
    match = re.search(rf"^{name}\s*:(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""
