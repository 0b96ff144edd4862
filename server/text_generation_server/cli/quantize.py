"""`quantize`, and `evaluate` to judge its result."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from loguru import logger

from text_generation_server.cli.options import (
    Device,
    JsonOutput,
    Length,
    LoggerLevel,
    LogLevel,
    ModelId,
    Quantize,
    Revision,
    TrustRemoteCode,
    start_logging,
)
from text_generation_server.quantize.options import (
    DEFAULT_FORMAT,
    FILE_SAMPLES,
    OWN_SAMPLES,
    Calibration,
    FormatName,
    Options,
)
from text_generation_server.utils.errors import UserError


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
        bool | None,
        typer.Option(
            help="Group GPTQ's inputs by importance, not position. "
            "On unless --rtn or --static-groups."
        ),
    ] = None,
    static_groups: Annotated[
        bool,
        typer.Option(
            "--static-groups",
            help="Keep each group's inputs adjacent, as vLLM needs of GPTQ. Calibration still "
            "rounds them by importance.",
        ),
    ] = False,
    sym: Annotated[
        bool | None,
        typer.Option(
            help="Fix zero points in the middle of the range, as vLLM and GPTQModel need of GPTQ. "
            "Off for GPTQ, and on for compressed-tensors."
        ),
    ] = None,
    head_bits: Annotated[
        int | None, typer.Option(help="The width of EXL2's output head. By default 6.")
    ] = None,
    calibration_file: Annotated[
        Path | None,
        typer.Option(
            "--calibration",
            help="Plain text, or JSON Lines of text or chats. By default the model writes its own.",
        ),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Windows of calibration text. By default {FILE_SAMPLES} from a file, and "
            f"{OWN_SAMPLES} that the model writes.",
        ),
    ] = None,
    own_samples: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Windows that the model writes beside those of --calibration, so that other "
            "kinds of text are calibrated too. By default --samples sets these too.",
        ),
    ] = None,
    length: Length = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Chooses the calibration text.")
    ] = Calibration.seed,
    percdamp: Annotated[
        float, typer.Option(help="Damping, as a share of each Hessian's mean diagonal.")
    ] = Calibration.damping,
    scaling: Annotated[
        bool,
        typer.Option(
            help="Fold activation-aware scales into the weights. "
            "Adapters trained on the original need --no-scaling."
        ),
    ] = Calibration.scaling,
    measurement: Annotated[
        Path | None, typer.Option(help="The measurement.json of an EXL2 copy of the same model.")
    ] = None,
    device: Device = None,
    rtn: Annotated[
        bool, typer.Option("--rtn", help="Round each weight to nearest, without calibration.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a quantized checkpoint at the output.")
    ] = False,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    logger_level: LoggerLevel = LogLevel.INFO,
    json_output: JsonOutput = False,
) -> None:
    """Write a quantized copy of a dense model. If interrupted, the same command resumes."""
    start_logging(logger_level, json_output, trust_remote_code)
    if not 0 < percdamp < 1:
        raise UserError(f"--percdamp is {percdamp:g}; give one above 0 and below 1")
    calibration = Calibration(
        calibration_file, samples, length, seed, percdamp, measurement, device, scaling, own_samples
    )
    if own_samples is not None and calibration_file is None:
        raise UserError("--own-samples adds to a file; add --calibration, or use --samples")
    # Released commands may spell out `--samples 32` beside --rtn, which was then the default.
    if rtn and calibration not in (Calibration(), Calibration(samples=32)):
        raise UserError(
            "--rtn does not calibrate; drop it, or drop --calibration, --samples, --length, "
            "--seed, --percdamp, --no-scaling, --measurement and --device"
        )
    from text_generation_server.quantize.convert import convert

    # Unwind the stack on SIGTERM, so that unfinished work is removed or reported.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options = Options(
        format_name,
        bits,
        group_size,
        act_order,
        head_bits,
        None if rtn else calibration,
        sym=sym,
        static_groups=static_groups,
    )
    convert(model_id, revision, output, options, overwrite)


def evaluate_model(
    model_id: ModelId,
    text: Annotated[Path, typer.Option(help="A file of plain text.")],
    against: Annotated[
        str | None, typer.Option(help="The original model, as a Hub id or a local directory.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Windows, from the text's start.")] = 8,
    length: Length = None,
    device: Device = None,
    revision: Revision = None,
    quantize: Quantize = None,
    logger_level: LoggerLevel = LogLevel.INFO,
) -> None:
    """Print a model's perplexity, and its KL divergence from and agreement with its original."""
    start_logging(logger_level, json_output=False)
    from text_generation_server import models
    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.quantize.evaluate import evaluate

    model = Checkpoint.open(model_id, revision, quantize)
    original = None if against is None else Checkpoint.open(against)
    for checkpoint in filter(None, (model, original)):
        models.describe(checkpoint.config, logger.warning)
    typer.echo(evaluate(model, original, text, samples, length, device))
