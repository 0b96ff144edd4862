"""`serve`: one shard."""

import gc
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from loguru import logger

from text_generation_server import models
from text_generation_server.backends import BackendOptions
from text_generation_server.cli.commits import Commits
from text_generation_server.cli.options import (
    JsonOutput,
    LoggerLevel,
    LogLevel,
    LoraAdapters,
    ModelId,
    Quantize,
    Revision,
    TrustRemoteCode,
    start_logging,
)
from text_generation_server.distributed import DistributedInfo
from text_generation_server.service.endpoints import Endpoints, TcpEndpoint
from text_generation_server.utils.errors import UserError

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
_DEFAULT_GRAPH_SIZES = ",".join(map(str, BackendOptions.cuda_graphs))


def serve(
    model_id: ModelId,
    revision: Revision = None,
    quantize: Quantize = None,
    lora_adapters: LoraAdapters = None,
    dtype: Annotated[
        Literal["float16", "bfloat16", "float32"] | None,
        typer.Option(help="The type of the activations. By default the backend chooses."),
    ] = None,
    rope_scaling: Annotated[
        Literal["linear", "dynamic"] | None,
        typer.Option(envvar="ROPE_SCALING", help="Replaces the model's own RoPE scaling."),
    ] = None,
    rope_factor: Annotated[
        float | None,
        typer.Option(envvar="ROPE_FACTOR", help="How many times longer the context becomes."),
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
    start_logging(logger_level, json_output, trust_remote_code)
    if speculate or max_input_tokens or otlp_endpoint or otlp_service_name:
        logger.warning(
            "--speculate, --max-input-tokens and --otlp-* have no effect on a shard; "
            "give them to the router"
        )
    info = DistributedInfo.from_environment()
    if sharded and info.world_size == 1:
        raise UserError("--sharded needs several shards; set WORLD_SIZE and RANK for each")
    info.claim_gpu()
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
    # Importing torch makes no garbage, but would spend a sixth of its time looking for some.
    gc.disable()
    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.checkpoint.lora import sources
    from text_generation_server.service import server

    gc.freeze()
    gc.enable()
    commits = Commits()
    adapters = sources.open_all(sources.parse(lora_adapters, model_id), commits.pinned)
    revision = commits.pinned(model_id, revision)
    checkpoint = Checkpoint.open(model_id, revision, quantize, rope_scaling, rope_factor)
    models.describe(checkpoint.config)
    server.serve(checkpoint, adapters=adapters, info=info, endpoints=endpoints, options=options)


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
