"""The `inspect` command."""

from typing import Annotated

import typer

from text_generation_server.cli.options import (
    LoggerLevel,
    LogLevel,
    ModelId,
    Revision,
    start_logging,
)


def inspect_model(
    model_id: ModelId,
    revision: Revision = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    logger_level: LoggerLevel = LogLevel.INFO,
) -> None:
    """Say what a model is, what it needs and what would stop it loading, without its weights."""
    start_logging(logger_level, json_output=False)
    from text_generation_server.inspection import printing
    from text_generation_server.inspection.inspect import inspect_checkpoint

    report = inspect_checkpoint(model_id, revision)
    typer.echo(printing.as_json(report) if as_json else printing.as_text(report))
    if report.problems:
        raise typer.Exit(1)
