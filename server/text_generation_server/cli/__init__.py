"""The `text-generation-server` command.

Each command imports what it needs, so that help and downloads do not wait for torch.
"""

import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from loguru import logger

from text_generation_server import logs, models
from text_generation_server.backends import BackendOptions
from text_generation_server.checkpoint import Config
from text_generation_server.errors import UserError
from text_generation_server.quantize.options import (
    DEFAULT_FORMAT,
    DEFAULT_LENGTH,
    Calibration,
    FormatName,
    Options,
)
from text_generation_server.sharding import Place
from text_generation_server.sharding.cuts import require_workable
from text_generation_server.sharding.endpoints import Endpoints, TcpEndpoint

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
# TGI's shard takes these.
RoutersOption = Annotated[str | None, typer.Option(hidden=True)]


def _gpu_option(variable: str, description: str) -> Any:
    return typer.Option(envvar=variable, help=description, rich_help_panel="GPU")


KvCacheDtype = Annotated[
    Literal["fp8_e4m3fn", "fp8_e5m2"] | None,
    _gpu_option("KV_CACHE_DTYPE", "Keep keys and values in 8 bits."),
]
CudaGraphs = Annotated[
    str, _gpu_option("CUDA_GRAPHS", "Batch sizes whose decode step is captured, or 0 for none.")
]
CudaMemoryFraction = Annotated[
    float, _gpu_option("CUDA_MEMORY_FRACTION", "The share of the GPU's memory to use.")
]
MatrixKernel = Annotated[
    Literal["exllamav2", "triton", "torch"] | None,
    _gpu_option("MATRIX_KERNEL", "What multiplies by quantized matrices."),
]
AttentionKernel = Annotated[
    Literal["flash-attn", "triton", "torch"] | None,
    _gpu_option("ATTENTION_KERNEL", "What computes attention."),
]
Length = Annotated[
    int | None,
    typer.Option(min=2, help=f"Tokens in a window. By default {DEFAULT_LENGTH}, if they fit."),
]
Device = Annotated[
    Literal["cuda", "cpu"] | None,
    typer.Option(help="What computes. By default cuda if there is a GPU."),
]
_DEFAULT_GRAPH_SIZES = ",".join(map(str, BackendOptions.cuda_graphs))


@app.command()
def download_weights(
    model_id: ModelId,
    revision: Revision = None,
    quantize: Quantize = None,
    extension: Annotated[
        Literal[".safetensors"], typer.Option(help="The only kind of weights file that is read.")
    ] = ".safetensors",
    auto_convert: Annotated[
        bool, typer.Option(help="Accepted, but a model with only pickled weights is refused.")
    ] = True,
    merge_lora: Annotated[
        bool, typer.Option("--merge-lora", help="Accepted, but an adapter is refused.")
    ] = False,
    num_shard: Annotated[
        int, typer.Option(min=1, help="Fail unless the model can be split over this many shards.")
    ] = 1,
    trust_remote_code: TrustRemoteCode = False,
    logger_level: LoggerLevel = LogLevel.INFO,
    json_output: JsonOutput = False,
) -> None:
    """Fetch the files that serving needs, unless they are here already, and check them."""
    _start_logging(logger_level, json_output, trust_remote_code)
    from text_generation_server.checkpoint.repository import Repository

    def check(config: Config, quantization: object | None) -> None:
        models.require_supported(config)
        require_workable(config, num_shard, quantization is not None)

    repository = Repository.open(model_id, revision, quantize, check)
    check(repository.config, repository.quantization)  # Some formats show only in the weights.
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
        Literal["cuda", "cpu", "reference"] | None,
        typer.Option(
            envvar="BACKEND", help="What runs the model. By default cuda if there is a GPU."
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Compute threads. By default one per usable core.")
    ] = None,
    kv_cache_dtype: KvCacheDtype = None,
    cuda_graphs: CudaGraphs = _DEFAULT_GRAPH_SIZES,
    cuda_memory_fraction: CudaMemoryFraction = BackendOptions.cuda_memory_fraction,
    matrix_kernel: MatrixKernel = None,
    attention_kernel: AttentionKernel = None,
    uds_path: Annotated[
        Path, typer.Option(help="The shard listens on this path followed by -RANK.")
    ] = Path("/tmp/text-generation-server"),
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Listen on TCP too. Callers need SHARD_SECRET."),
    ] = None,
    sharded: Annotated[
        bool, typer.Option("--sharded", help="Fail unless WORLD_SIZE is more than 1.")
    ] = False,
    speculate: RoutersOption = None,
    max_input_tokens: RoutersOption = None,
    otlp_endpoint: RoutersOption = None,
    otlp_service_name: RoutersOption = None,
    trust_remote_code: TrustRemoteCode = False,
    logger_level: LoggerLevel = LogLevel.INFO,
    json_output: JsonOutput = False,
) -> None:
    """Load a model and run the router's steps over gRPC, as shard RANK of WORLD_SIZE."""
    _start_logging(logger_level, json_output, trust_remote_code)
    if speculate or max_input_tokens or otlp_endpoint or otlp_service_name:
        logger.warning(
            "--speculate, --max-input-tokens and --otlp-* have no effect on a shard; "
            "give them to the router"
        )
    place = Place.from_environment()
    if sharded and place.count == 1:
        raise UserError("--sharded needs several shards; set WORLD_SIZE and RANK for each")
    place.claim_gpu()
    endpoints = Endpoints(uds_path, None if listen is None else TcpEndpoint.at(listen))
    options = BackendOptions(
        name=backend,
        dtype=dtype,
        threads=threads,
        kv_cache_dtype=kv_cache_dtype,
        cuda_graphs=_graph_sizes(cuda_graphs),
        cuda_memory_fraction=_memory_fraction(cuda_memory_fraction),
        matrix_kernel=matrix_kernel,
        attention_kernel=attention_kernel,
    )
    from text_generation_server import service
    from text_generation_server.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(model_id, revision, quantize)
    models.require_supported(checkpoint.config)
    service.serve(checkpoint, place=place, endpoints=endpoints, options=options)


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
        bool | None,
        typer.Option(help="Group GPTQ's inputs by importance, not position. On unless --rtn."),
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
        int, typer.Option(min=1, help="Windows of calibration text.")
    ] = Calibration.samples,
    length: Length = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Chooses the calibration text.")
    ] = Calibration.seed,
    percdamp: Annotated[
        float, typer.Option(help="Damping, as a share of each Hessian's mean diagonal.")
    ] = Calibration.damping,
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
    _start_logging(logger_level, json_output, trust_remote_code)
    if not 0 < percdamp < 1:
        raise UserError(f"--percdamp is {percdamp:g}; give one above 0 and below 1")
    calibration = Calibration(
        calibration_file, samples, length, seed, percdamp, measurement, device
    )
    if rtn and calibration != Calibration():
        raise UserError(
            "--rtn does not calibrate; drop it, or drop --calibration, --samples, --length, "
            "--seed, --percdamp, --measurement and --device"
        )
    from text_generation_server.quantize.convert import convert

    # Unwind, so that unfinished work is removed or reported.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options = Options(
        format_name, bits, group_size, act_order, head_bits, None if rtn else calibration
    )
    convert(model_id, revision, output, options, overwrite)


@app.command(name="evaluate")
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
    logger_level: LoggerLevel = LogLevel.INFO,
) -> None:
    """Print a model's perplexity, and its KL divergence from and agreement with its original."""
    _start_logging(logger_level, json_output=False)
    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.quantize.evaluate import evaluate

    model = Checkpoint.open(model_id, revision)
    original = None if against is None else Checkpoint.open(against)
    typer.echo(evaluate(model, original, text, samples, length, device))


def main() -> None:
    with logs.exit_on_error():
        app()


def _start_logging(level: LogLevel, json_output: bool, trust_remote_code: bool = False) -> None:
    logs.configure(level.value, json_output)
    if trust_remote_code:
        logger.warning("--trust-remote-code has no effect: a repository's code is never run")


def _graph_sizes(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    if words == ["0"]:
        return ()
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise UserError(
            f"--cuda-graphs is {text!r}; list batch sizes, as in 1,2,4, or give 0 alone for none"
        )
    return tuple(sorted(set(map(int, words))))


def _memory_fraction(fraction: float) -> float:
    if not 0 < fraction <= 1:
        raise UserError(f"--cuda-memory-fraction is {fraction:g}; give one above 0 and at most 1")
    return fraction
