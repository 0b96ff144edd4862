"""`python -m benchmarks.gpu_kit.pack`: packs the working tree, and what was built from it."""

import os
import platform
import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.commands import BenchmarkError, program, run, run_app
from benchmarks.gpu_kit import EXLLAMAV2_SOURCE, ROOT
from text_generation_server import _kernels

MAX_BYTES = 50 * 10**6

_PROGRAMS = ("text-generation-launcher", "text-generation-router", "text-generation-benchmark")
_WHEELS = ("gguf", "grpcio", "loguru", "protobuf")
"""A GPU machine seldom has gguf, loguru, or a gRPC as recent as the generated code needs."""
_PACKAGE = Path("server/text_generation_server")
_SERVER_SCRIPT = """#!/bin/sh
exec "${PYTHON:-python3}" -P -c 'from text_generation_server.cli import main; main()' "$@"
"""


def pack(
    archive: Annotated[Path, typer.Option(dir_okay=False)] = Path("build/gpu-kit.tar.gz"),
    python_version: Annotated[str, typer.Option(help="That of the GPU machine.")] = "3.12",
) -> None:
    """Pack what a GPU machine without a network or Rust needs to test and measure Shardline."""
    from text_generation_server.backends.cuda.gemm import exllamav2_kernel  # slow to import

    archive.unlink(missing_ok=True)  # After a failure, an older kit must not pass for this one.
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch) / "gpu-kit"
        copy_tree(ROOT, kit)
        add_built_files(kit)
        _add_wheels(_pinned(_WHEELS), kit / "site-packages", python_version)
        _add_wheels(
            [f"exllamav2=={exllamav2_kernel.VERSION}"], kit / EXLLAMAV2_SOURCE, python_version
        )
        write_archive(kit, archive, MAX_BYTES)
    print(f"{archive} has {archive.stat().st_size / 1e6:.1f} MB. On the GPU machine, run:")
    print(f"  tar -xzf {archive.name} && gpu-kit/run")


def copy_tree(checkout: Path, kit: Path) -> None:
    """Copies all that git does not ignore, as it is now, so that tuning needs no commits."""
    git = (program("git"), "-C", checkout)
    names = run(*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(None, names.split("\0")):
        if (checkout / name).is_file():  # git also lists a file that was deleted.
            (kit / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(checkout / name, kit / name)
    (kit / "COMMIT").write_text(run(*git, "describe", "--always", "--dirty"))


def add_built_files(kit: Path) -> None:
    """Adds the programs, the kernels' library and the gRPC code of the installation in use."""
    library, strip = Path(_kernels.__file__), program("strip")
    (kit / "bin").mkdir()
    for name in _PROGRAMS:
        run(strip, "-o", kit / "bin" / name, program(name))
    # It uses only Python's stable ABI, but an editable install names it after one interpreter.
    run(strip, "-o", kit / _PACKAGE / "_kernels.abi3.so", library)
    for name in ("shard_pb2.py", "shard_pb2_grpc.py"):
        shutil.copy(library.parent / "pb" / name, kit / _PACKAGE / "pb")
    server = kit / "bin" / "text-generation-server"
    server.write_text(_SERVER_SCRIPT)
    server.chmod(0o755)
    shutil.copy(Path(__file__).with_name("run"), kit)


def _pinned(names: Sequence[str]) -> list[str]:
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    return [f"{name}=={pins[name]}" for name in names]


def write_archive(kit: Path, archive: Path, max_bytes: int) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=archive.parent) as scratch:
        unfinished = Path(scratch) / archive.name
        with tarfile.open(unfinished, "w:gz", compresslevel=6) as file:
            file.add(kit, kit.name)
        if (size := unfinished.stat().st_size) >= max_bytes:
            largest = sorted(kit.rglob("*"), key=os.path.getsize, reverse=True)[:3]
            raise BenchmarkError(
                f"The kit would have {size / 1e6:.1f} MB, and must stay under {max_bytes / 1e6:g}. "
                f"Its largest files are {', '.join(str(p.relative_to(kit)) for p in largest)}; "
                "have git ignore what does not belong, and build with Cargo's release profile"
            )
        unfinished.replace(archive)


def _add_wheels(requirements: Sequence[str], folder: Path, python_version: str) -> None:
    """They travel unpacked, so that nothing is installed on the other machine."""
    tags = (f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in ("2014", "_2_28"))
    run(
        *(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder),
        *("--only-binary=:all:", "--python-version", python_version, *tags, *requirements),
    )


if __name__ == "__main__":
    run_app(pack)
