"""Finding and running the programs that the benchmark relies on."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import typer
from rich.console import Console

progress = Console(stderr=True, style="dim", markup=False, highlight=False, soft_wrap=True)

Argument = str | int | Path


class BenchmarkError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy."""


def run_app(command: Callable[..., None]) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(command)
    # Unwind the stack, so that the servers stop and unfinished cache entries are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


def writable(path: Path | None) -> Path | None:
    """Checks an option that names an output file."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise typer.BadParameter("name a file in a directory that exists")
    return path


def program(name: str) -> Path:
    """Looks beside the interpreter first, so that its environment need not be activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    found = shutil.which(name, path=path)
    if found is None:
        raise BenchmarkError(f"{name} is not installed; see docs/benchmark.md for the set-up")
    return Path(found)


def run(*command: Argument) -> str:
    """Returns the standard output of a command that must succeed."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        output = last_lines(result.stdout + result.stderr)
        raise BenchmarkError(f"`{' '.join(words)}` exited with {result.returncode}:\n{output}")
    return result.stdout


def last_lines(output: str) -> str:
    return "\n".join(output.splitlines()[-20:])
