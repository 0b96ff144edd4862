"""Installs OpenVINO in the benchmark's cache, and runs the scripts that need it."""

import hashlib
import sys
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.commands import Argument, run

_FOLDER = Path(__file__).parent
_REQUIREMENTS = _FOLDER / "requirements.txt"


def version() -> str:
    pins = dict(line.split("==") for line in _REQUIREMENTS.read_text().split("\n") if "==" in line)
    return pins["openvino-genai"]


def script(name: str) -> list[Argument]:
    """The command that runs a script of this folder, with telemetry and the Hub switched off."""
    variables = (f"PYTHONPATH={_packages()}", "OPENVINO_TELEMETRY_OPTOUT=1", "HF_HUB_OFFLINE=1")
    return ["env", *variables, sys.executable, "-P", _FOLDER / name]


def _packages() -> Path:
    def install(folder: Path) -> None:
        pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile")
        run(*pip, "--target", folder, "--requirement", _REQUIREMENTS)

    digest = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:12]
    return cached(f"openvino/{sys.implementation.cache_tag}-{digest}", install)
