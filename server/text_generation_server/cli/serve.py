"""`serve`: one shard."""

import gc
from pathlib import Path
from typing import Annotated

import typer
from loguru import logger

from text_generation_server import generic, models
from text_generation_server.backends.options import (
    BackendOptions,
    DiskCacheOptions,
    WeightCacheOptions,
)
from text_generation_server.cli.commits import Commits
from text_generation_server.cli.options import (
    DraftModel,
    JsonOutput,
    LoggerLevel,
    LogLevel,
    LoraAdapters,
    ModelId,
    ModelImpl,
    ModelTask,
    Quantize,
    Revision,
    TrustRemoteCode,
    VisionModel,
    shared_option,
    start_logging,
)
from text_generation_server.distributed import DistributedInfo
from text_generation_server.models import tasks
from text_generation_server.service.endpoints import Endpoints, TcpEndpoint
from text_generation_server.utils.errors import UserError
from text_generation_server.utils.flags import FLAGS

# These flags belong to the router. They are accepted because TGI's shard takes them.
RouterOption = Annotated[str | None, typer.Option(hidden=True)]


def serve(
    model_id: ModelId,
    revision: Revision = None,
    quantize: Quantize = None,
    model_impl: ModelImpl = None,
    model_task: ModelTask = None,
    lora_adapters: LoraAdapters = None,
    draft_model: DraftModel = None,
    vision_model: VisionModel = None,
    mm_processor_kwargs: Annotated[str | None, shared_option("mm-processor-kwargs")] = None,
    dtype: Annotated[str | None, shared_option("dtype")] = None,
    rope_scaling: Annotated[str | None, shared_option("rope-scaling")] = None,
    rope_factor: Annotated[float | None, shared_option("rope-factor")] = None,
    backend: Annotated[str | None, shared_option("backend")] = None,
    threads: Annotated[int | None, shared_option("threads")] = None,
    weight_cache_dir: Annotated[str | None, shared_option("weight-cache-dir")] = None,
    weight_cache_size: Annotated[
        float, shared_option("weight-cache-size")
    ] = WeightCacheOptions.size_gib,
    kv_cache_dtype: Annotated[str | None, shared_option("kv-cache-dtype")] = None,
    cuda_graphs: Annotated[str | None, shared_option("cuda-graphs")] = None,
    cuda_memory_fraction: Annotated[
        float, shared_option("cuda-memory-fraction")
    ] = BackendOptions.cuda_memory_fraction,
    matrix_kernel: Annotated[str | None, shared_option("matrix-kernel")] = None,
    attention_kernel: Annotated[str | None, shared_option("attention-kernel")] = None,
    prefix_cache_dir: Annotated[str | None, shared_option("prefix-cache-dir")] = None,
    prefix_cache_size: Annotated[
        float, shared_option("prefix-cache-size")
    ] = DiskCacheOptions.size_gib,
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
    speculate: Annotated[int | None, typer.Option(hidden=True)] = None,
    max_input_tokens: RouterOption = None,
    otlp_endpoint: RouterOption = None,
    otlp_service_name: RouterOption = None,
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
    FLAGS["prefix-cache-size"].check_number(prefix_cache_size)
    FLAGS["rope-factor"].check_number(rope_factor)
    FLAGS["cuda-memory-fraction"].check_number(cuda_memory_fraction)
    FLAGS["weight-cache-size"].check_number(weight_cache_size)
    options = BackendOptions(
        name=backend,
        dtype=dtype,
        threads=threads,
        kv_cache_dtype=kv_cache_dtype,
        cuda_graphs=None if cuda_graphs is None else FLAGS["cuda-graphs"].parse_sizes(cuda_graphs),
        cuda_memory_fraction=cuda_memory_fraction,
        matrix_kernel=matrix_kernel,
        attention_kernel=attention_kernel,
    )
    # Disable the GC while importing torch: it takes a sixth of the import time and frees nothing.
    gc.disable()
    from text_generation_server.checkpoint import Checkpoint
    from text_generation_server.checkpoint.lora import sources
    from text_generation_server.checkpoint.lora.adapter import Adapter
    from text_generation_server.cli.draft_model import draft_checkpoint
    from text_generation_server.cli.vision_model import NONE, find_tower
    from text_generation_server.service import server
    from text_generation_server.service.images import VisionOptions

    gc.freeze()
    gc.enable()
    commits = Commits()
    adapters = [
        Adapter.open(name, location, commits.pinned(location, wanted))
        for name, location, wanted in sources.parse(lora_adapters, model_id)
    ]
    revision = commits.pinned(model_id, revision)
    checkpoint = Checkpoint.open(model_id, revision, quantize, rope_scaling, rope_factor)
    wants_images = bool(mm_processor_kwargs) or (vision_model or NONE) != NONE
    if (task := tasks.choose_task(checkpoint, model_task)) != "generate":
        tasks.describe(checkpoint.config, task)
        tasks.refuse_options(
            task,
            num_shard=info.world_size > 1,
            model_impl=model_impl == "transformers",
            lora_adapters=bool(adapters),
            draft_model=bool(draft_model),
            prefix_cache_dir=bool(prefix_cache_dir),
            mm_processor_kwargs=bool(mm_processor_kwargs),
            vision_model=wants_images,
        )
    elif generic.is_chosen(checkpoint.config, model_impl):
        scales_rope = rope_scaling is not None or rope_factor is not None
        generic.refuse_options(checkpoint.config, info.world_size, bool(adapters), scales_rope)
    else:
        models.describe(checkpoint.config)
    draft = draft_checkpoint(draft_model, commits, checkpoint, info) if draft_model else None
    tower = find_tower(vision_model, commits, checkpoint)
    server.serve(
        checkpoint,
        draft=draft,
        with_mtp=speculate != 0 and draft is None,
        adapters=adapters,
        info=info,
        disk_cache_options=DiskCacheOptions(prefix_cache_dir or None, prefix_cache_size),
        endpoints=endpoints,
        options=options,
        cache_options=WeightCacheOptions(weight_cache_dir, weight_cache_size),
        model_impl=model_impl,
        task=task,
        vision=VisionOptions(tower, mm_processor_kwargs, wants_images),
    )
