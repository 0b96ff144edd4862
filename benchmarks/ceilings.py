"""What the machine can do at this moment: memory's bandwidth, and the int8 multipliers' peak."""

import hashlib
import platform
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.cache import cached
from benchmarks.commands import BenchmarkError, program, run

# The probe is an example of the client's crate, so that the wheel does not ship it.
_SOURCES = Path(__file__).parent / "client" / "examples" / "ceilings"


class Ceilings(NamedTuple):
    bytes: float
    """Read from memory in a second."""
    products: float
    """Multiply-accumulates of bytes in a second."""


Probe = Callable[[], Ceilings]


@contextmanager
def probe(threads: int) -> Iterator[Probe]:
    """The process keeps its buffer between probes, so that each begins at once."""
    command, pipe = [str(_executable()), str(threads)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as process:

        def measure() -> Ceilings:
            assert process.stdin and process.stdout
            if process.poll() is None:
                process.stdin.write(b"\n")
            if not (line := process.stdout.readline()):
                raise BenchmarkError(f"The probe {command[0]} exited with {process.wait()}")
            return Ceilings(*map(float, line.split()))

        measure()  # Returns once the buffer is filled.
        yield measure


def _executable() -> Path:
    def build(output: Path) -> None:
        run(program("rustc"), "-O", "--edition", 2024, _SOURCES / "main.rs", "-o", output)

    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.rs")))
    return cached(f"probe/{platform.machine()}-{hashlib.sha256(sources).hexdigest()[:12]}", build)
