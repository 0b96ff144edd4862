"""`python -m benchmarks.gpu_kit.build_exllamav2 SOURCE ENTRY` builds exllamav2 into the cache.

The entry is a folder for PYTHONPATH, with the package and its prebuilt extension. It appears only
once it is complete: a build that is cut off leaves a lock, which would block every later import.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.commands import BenchmarkError, run_app

_EXTENSION = "exllamav2_ext"


def build(source: Path, entry: str) -> None:
    """Build the extension of the unpacked wheel in SOURCE, as ENTRY of the cache."""

    def make(folder: Path) -> None:
        shutil.copytree(source, folder)
        objects = folder.with_name("objects")
        variables = {"PYTHONPATH": str(folder), "TORCH_EXTENSIONS_DIR": str(objects)}
        # A toolkit may be little more than nvcc. torch's wheels bring its libraries' headers.
        wheels = Path(sysconfig.get_path("platlib"), "nvidia")
        headers = [os.environ.get("CPLUS_INCLUDE_PATH"), *map(str, wheels.glob("*/include"))]
        variables["CPLUS_INCLUDE_PATH"] = os.pathsep.join(filter(None, headers))
        # The package compiles its extension as it is first imported.
        command = [sys.executable, "-P", "-c", "import exllamav2"]
        if subprocess.run(command, env=os.environ | variables).returncode:
            raise BenchmarkError("exllamav2 did not build; it needs nvcc, ninja and a C++ compiler")
        shutil.move(objects / _EXTENSION / f"{_EXTENSION}.so", folder)

    cached(entry, make)


if __name__ == "__main__":
    run_app(build)
