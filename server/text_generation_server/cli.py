"""The `text-generation-server` command.

Each command imports what it needs, so that help and downloads do not wait for torch.
"""

import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer
from loguru import logger

from text_generation_server import logs, models
from text_generation_server.errors import UserError
from text_generation_server.quantize.options import DEFAULT_FORMAT, FormatName, Options

app = typer.Typer(
    help="Shardline's model shard, and the tools that prepare checkpoints for it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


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
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Accepted, but repository code is never run.")
]
LoggerLevel = Annotated[LogLevel, typer.Option(case_sensitive=False, help="The least to log.")]
JsonOutput = Annotated[
    bool, typer.Option("--json-output", help="Log one JSON object per line on stdout.")
]


@app.command()
def download_weights(
    model_id: ModelId,
    revision: Revision = None,
    quantize: Quantize = None,
    trust_remote_code: TrustRemoteCode = False,
    logger_level: LoggerLevel = LogLevel.INFO,
    json_output: JsonOutput = False,
) -> None:
    """Fetch the files that serving needs, unless they are here already, and check them."""
    _start_logging(logger_level, json_output, trust_remote_code)
    from text_generation_server.checkpoint.repository import Repository

    repository = Repository.open(
        model_id, revision, quantize, lambda config, _: models.require_supported(config)
    )
    logger.info(f"The files of {model_id} are in {repository.directory}")


@app.command()
def serve(
    model_id: ModelId,
    revision: Revision = None,
    quantize: Quantize = None,
    dtype: Annotated[
        Literal["float16", "bfloat16", "float32"] | None,
        typer.Option(help="The type of the activations. By default the back end chooses."),
    ] = None,
    backend: Annotated[
        Literal["cpu", "reference"] | None,
        typer.Option(help="What runs the model. By default the fastest available."),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Compute threads. By default one per usable core.")
    ] = None,
    uds_path: Annotated[
        Path, typer.Option(help="The shard listens on this path followed by -RANK.")
    ] = Path("/tmp/text-generation-server"),
    trust_remote_code: TrustRemoteCode = False,
    logger_level: LoggerLevel = LogLevel.INFO,
    json_output: JsonOutput = False,
) -> None:
    """Load a model and run the router's steps, over gRPC on a Unix socket."""
    _start_logging(logger_level, json_output, trust_remote_code)
    socket_path = Path(f"{uds_path}-{_rank()}")
    from text_generation_server import service
    from text_generation_server.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(model_id, revision, quantize)
    models.require_supported(checkpoint.config)
    service.serve(
        checkpoint, socket_path=socket_path, backend_name=backend, dtype_name=dtype, threads=threads
    )


@app.command(name="quantize")
def quantize_model(
    model_id: ModelId,
    output: Annotated[Path, typer.Argument(help="The directory to create.")],
    format_name: Annotated[
        FormatName, typer.Option("--format", case_sensitive=False, help="The format to write.")
    ] = DEFAULT_FORMAT,
    bits: Annotated[
        float, typer.Option(help="Bits per weight; an average where the format mixes widths.")
    ] = 4,
    group_size: Annotated[
        int | None,
        typer.Option(
            "--group-size",
            "--groupsize",
            help="Inputs that share a scale, or -1 for all. By default 128, 64 or 32, whichever "
            "is the first to divide the model's sizes.",
        ),
    ] = None,
    act_order: Annotated[
        bool, typer.Option("--act-order", help="Group the inputs by importance, not position.")
    ] = False,
    rtn: Annotated[
        bool, typer.Option("--rtn", help="Round each weight to nearest, without calibration.")
    ] = False,
    revision: Revision = None,
    logger_level: LoggerLevel = LogLevel.INFO,
    json_output: JsonOutput = False,
) -> None:
    """Write a quantized copy of a dense model."""
    _start_logging(logger_level, json_output)
    if not rtn:
        raise UserError("Calibration is not available yet; pass --rtn to round to nearest")
    from text_generation_server.quantize.convert import convert

    # Unwind, so that the unfinished output is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    convert(model_id, revision, output, Options(format_name, bits, group_size, act_order))


def main() -> None:
    with logs.exit_on_error():
        app()


def _start_logging(level: LogLevel, json_output: bool, trust_remote_code: bool = False) -> None:
    logs.configure(level.value, json_output)
    if trust_remote_code:
        logger.warning("--trust-remote-code has no effect: a repository's code is never run")


def _rank() -> int:
    rank = os.environ.get("RANK") or "0"
    if not rank.isdecimal():
        raise UserError(f"RANK is {rank!r}; set it to the shard's number, counting from 0")
    return int(rank)
