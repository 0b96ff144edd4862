"""The options that several commands have."""

from enum import StrEnum
from typing import Annotated, Literal

import typer
from loguru import logger

from text_generation_server.quantize.options import (
    DEFAULT_LENGTH,
)
from text_generation_server.utils import logs


class LogLevel(StrEnum):
    DEBUG = "DEBUG"
    INFO = "INFO"
    WARN = "WARN"
    WARNING = "WARNING"
    ERROR = "ERROR"


ModelId = Annotated[str, typer.Argument(help="A Hub id or a local directory.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Quantize = Annotated[
    str | None,
    typer.Option(help="Fail unless the checkpoint has this format. It is detected anyway."),
]
LoraAdapters = Annotated[
    str | None,
    typer.Option(
        envvar="LORA_ADAPTERS",
        help="PEFT adapters, separated by commas: ID, ID@REVISION or NAME=PATH.",
    ),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Accepted, but repository code is never run.")
]
LoggerLevel = Annotated[LogLevel, typer.Option(case_sensitive=False, help="The least to log.")]
JsonOutput = Annotated[
    bool, typer.Option("--json-output", help="Log one JSON object per line on stdout.")
]
Length = Annotated[
    int | None,
    typer.Option(min=2, help=f"Tokens in a window. By default {DEFAULT_LENGTH}, if they fit."),
]
Device = Annotated[
    Literal["cuda", "cpu"] | None,
    typer.Option(help="What computes. By default cuda if there is a GPU."),
]


def start_logging(level: LogLevel, json_output: bool, trust_remote_code: bool = False) -> None:
    logs.configure(level.value, json_output)
    if trust_remote_code:
        logger.warning("--trust-remote-code has no effect: a repository's code is never run")
