"""Runs stages in phases, within a budget of time, whatever fails.

The stages of a phase run at once. A phase starts only when every process of the last has ended.
"""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from benchmarks.commands import Argument, progress
from benchmarks.gpu_kit import ROOT, supervisor

Figures = dict[str, Any]
"""What a stage found, as JSON. Its key `summary` holds a few lines for the table."""

_MAX_STRETCH = 2
"""A stage may use time that others left, but one that hangs should not use all of it."""


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[Argument]
    seconds: float
    """The time that is set aside for it."""
    log: Path
    variables: Mapping[str, str] = field(default_factory=dict)
    read_figures: Callable[[], Figures] = dict
    """Called even after a failure, since a stage may have saved some."""
    skip_reason: str | None = None


Phase = Sequence[Stage]


class Status(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    status: Status = Status.UNFINISHED
    seconds: float = 0
    figures: Figures = field(default_factory=dict)

    @property
    def is_failure(self) -> bool:
        return self.status not in (Status.PASSED, Status.SKIPPED)


def run_phases(phases: Sequence[Phase], budget: float) -> Generator[Outcome, None, None]:
    """Yields each outcome as its stage ends. No stage takes time set aside for a later phase."""
    deadline = time.monotonic() + budget
    set_aside = [max((stage.seconds for stage in phase), default=0) for phase in phases]
    for index, phase in enumerate(phases):
        yield from _run_phase(phase, deadline - time.monotonic() - sum(set_aside[index + 1 :]))


def _run_phase(phase: Phase, seconds: float) -> Iterator[Outcome]:
    started = time.monotonic()
    running: dict[subprocess.Popen[bytes], Stage] = {}
    try:
        for stage in phase:
            if stage.skip_reason:
                yield Outcome(stage, Status.SKIPPED, figures={"summary": [stage.skip_reason]})
            else:
                running[_start(stage, max(min(seconds, _MAX_STRETCH * stage.seconds), 0))] = stage
        while running:
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                yield _outcome(running.pop(process), process.returncode, time.monotonic() - started)
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()


def _start(stage: Stage, seconds: float) -> subprocess.Popen[bytes]:
    progress.print(f"{stage.name}: started, for at most {seconds:.0f} s")
    command = [str(word) for word in stage.command]
    with stage.log.open("a") as log:
        print(f"$ {shlex.join(command)}", file=log, flush=True)
        return subprocess.Popen(
            [sys.executable, "-m", supervisor.__name__, str(seconds), *command],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **stage.variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,  # It must outlive a signal to our group, to end the stage's processes.
        )


def _outcome(stage: Stage, code: int, seconds: float) -> Outcome:
    status = {0: Status.PASSED, supervisor.TIMED_OUT: Status.TIMED_OUT}.get(code, Status.FAILED)
    try:
        figures = stage.read_figures()
    except (OSError, SyntaxError, ValueError) as error:  # XML's errors are syntax errors.
        figures = {}
        if status is Status.PASSED:
            status, figures = Status.FAILED, {"summary": [f"its figures are unreadable: {error}"]}
    progress.print(f"{stage.name}: {status} after {seconds:.0f} s")
    return Outcome(stage, status, seconds, figures)
