"""Facts about the machine: its processor and its memory."""

import functools
import hashlib
import platform
import shutil
import sys
from pathlib import Path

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


def peak_memory(status: str) -> int:
    """A process's peak resident bytes, from the text of its /proc/PID/status."""
    return int(_field(status, "VmHWM").removesuffix("kB")) * 1024


def private_memory(status: str) -> int:
    """A process's anonymous resident bytes, from the same text."""
    return int(_field(status, "RssAnon").removesuffix("kB")) * 1024


@functools.cache
def bare_torch_memory() -> int:
    script = "import torch; print(open('/proc/self/status').read())"
    return peak_memory(run(sys.executable, "-c", script))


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
    for line in text.splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""
