"""The options that several commands have."""

from enum import StrEnum
from typing import Annotated, Any, Literal

import typer
from loguru import logger

from text_generation_server.quantize.options import DEFAULT_LENGTH
from text_generation_server.utils import logs
from text_generation_server.utils.flags import FLAGS


class LogLevel(StrEnum):
    DEBUG = "DEBUG"
    INFO = "INFO"
    WARN = "WARN"
    WARNING = "WARNING"
    ERROR = "ERROR"


def shared_option(name: str) -> Any:
    """The option for a flag that the launcher accepts too, as `utils/flags.json` declares it."""
    flag = FLAGS[name]

    def check_choice(value: str | None) -> str | None:
        if value not in (None, *flag.choices, *flag.unsupported):
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(flag.choices)}")
        return value

    return typer.Option(
        f"--{name}",
        envvar=None if flag.launcher_only_variable else name.upper().replace("-", "_"),
        metavar="|".join(flag.choices) or flag.value_name,
        help=flag.help,
        show_default=flag.default or False,
        rich_help_panel=flag.heading,
        callback=check_choice if flag.choices else None,
        min=1 if flag.type == "count" else None,
    )


ModelId = Annotated[str, typer.Argument(help="A Hub id or a local directory.")]
Revision = Annotated[str | None, shared_option("revision")]
Quantize = Annotated[str | None, shared_option("quantize")]
ModelImpl = Annotated[str | None, shared_option("model-impl")]
ModelTask = Annotated[str | None, shared_option("model-task")]
LoraAdapters = Annotated[str | None, shared_option("lora-adapters")]
DraftModel = Annotated[str | None, shared_option("draft-model")]
VisionModel = Annotated[str | None, shared_option("vision-model")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Accepted, but repository code is never run.")
]
LoggerLevel = Annotated[LogLevel, typer.Option(case_sensitive=False, help="The log level.")]
JsonOutput = Annotated[
    bool, typer.Option("--json-output", help="Log one JSON object per line on stdout.")
]
Length = Annotated[
    int | None,
    typer.Option(min=2, help=f"Tokens in a window. By default {DEFAULT_LENGTH}, if they fit."),
]
Device = Annotated[
    Literal["cuda", "cpu"] | None,
    typer.Option(help="The device to compute on. By default cuda if there is a GPU."),
]


def start_logging(level: LogLevel, json_output: bool, trust_remote_code: bool = False) -> None:
    logs.configure(level.value, json_output)
    if trust_remote_code:
        logger.warning("--trust-remote-code has no effect: a repository's code is never run")
