"""What the commands of this package share: their options, their device and their output."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.commands import BenchmarkError

TINY_WARNING = "A tiny model only tests the harness: these figures are meaningless for speed."

_PIPED_WIDTH = 120


def _in_a_directory(path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise typer.BadParameter("name a file in a directory that exists")
    return path


Tiny = Annotated[
    bool, typer.Option("--tiny", help="Test the harness on a toy model. It needs no GPU.")
]
Prepare = Annotated[
    bool,
    typer.Option("--prepare", help="Only write the checkpoints and compile the kernels."),
]
Rounds = Annotated[int, typer.Option("--rounds", "-r", min=1, help="Of each load.")]
JsonFile = Annotated[
    Path | None, typer.Option(dir_okay=False, callback=_in_a_directory, help="Save every figure.")
]


def choose_device(tiny: bool) -> str:
    """Returns its name. Child processes inherit the choice."""
    import torch  # The GPU kit's own process uses this module, and does without torch.

    if torch.cuda.is_available():
        if os.environ.get("TRITON_INTERPRET") == "1":
            raise BenchmarkError("TRITON_INTERPRET=1 would keep the kernels off the GPU; unset it")
        return torch.cuda.get_device_name()
    if not tiny:
        raise BenchmarkError(
            "torch finds no NVIDIA GPU, so there is nothing to measure; --tiny tests the harness "
            "without one"
        )
    os.environ["TRITON_INTERPRET"] = "1"
    return "Triton's interpreter, without a GPU"


def console() -> Console:
    output = Console(markup=False, highlight=False)
    if not output.is_terminal:
        output.width = _PIPED_WIDTH
    return output


def table(label: str, *figures: str) -> Table:
    return Table(label, *(Column(name, justify="right") for name in figures), box=box.MARKDOWN)


def save(path: Path, figures: Mapping[str, Any], summary: Sequence[str]) -> None:
    """Replaces the file atomically, so that a run may save as it goes and be stopped at any time.

    `summary` gives the main figures in a few lines.
    """
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_text(json.dumps({"summary": summary, **figures}, indent=2) + "\n")
    unfinished.replace(path)
