"""Starts a shard: joins the other shards, loads the model and opens the gRPC server."""

import gc
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import torch
from loguru import logger

from text_generation_server.backends import BackendOptions, create_backend, process_limits
from text_generation_server.backends.base import Backend
from text_generation_server.backends.options import DiskCacheOptions, WeightCacheOptions
from text_generation_server.backends.weight_cache import WeightCache
from text_generation_server.checkpoint import Checkpoint, tokenizer
from text_generation_server.checkpoint.fingerprint import Fingerprints
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.rendezvous import join
from text_generation_server.models.tasks import Task
from text_generation_server.pb import shard_pb2_grpc as pb_grpc
from text_generation_server.runner.model import ServedModel, load_model
from text_generation_server.runner.pooling import PoolingModel, load_pooling_model
from text_generation_server.runner.proposers import load_proposer
from text_generation_server.runner.proposers.draft_model import require_usable_draft
from text_generation_server.service import heartbeat
from text_generation_server.service.disk_cache import create_disk_cache, open_folder
from text_generation_server.service.endpoints import Endpoints, TcpEndpoint
from text_generation_server.service.guards import ExitOnReconnect, RequireSecret, exit_now
from text_generation_server.service.images import VisionOptions, load_images
from text_generation_server.service.pooling_servicer import PoolingServicer
from text_generation_server.service.servicer import (
    MIN_BYTES_TO_SERVE,
    THREAD_STACK_BYTES,
    ShardServicer,
)
from text_generation_server.service.step_socket import StepSocket
from text_generation_server.utils import status
from text_generation_server.utils.errors import UserError

# Two Step streams can overlap while one replaces the other, and health checks run beside them.
# So do transfers of three kinds, and two calls for images, one of which may be ending.
_HANDLER_THREADS = 10

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),  # With SO_REUSEPORT, two servers could bind one port.
    ("grpc.http2.max_ping_strikes", 0),  # The router pings often, to detect a dead link.
]


@process_limits.explained()
def serve(
    checkpoint: Checkpoint,
    *,
    adapters: Sequence[Adapter],
    info: DistributedInfo,
    disk_cache_options: DiskCacheOptions,
    endpoints: Endpoints,
    options: BackendOptions,
    cache_options: WeightCacheOptions,
    model_impl: str | None = None,
    draft: Checkpoint | None = None,
    with_mtp: bool = False,
    task: Task = "generate",
    vision: VisionOptions,
) -> None:
    """Loads the model, then listens until SIGTERM or SIGINT."""
    started = time.monotonic()
    process_limits.share_malloc_arenas()
    process_limits.require_room(THREAD_STACK_BYTES, "loading the model")
    fingerprints = Fingerprints(checkpoint, adapters, with_tokenizer=info.rank == 0)
    tokenizer_path = tokenizer.prepare(checkpoint.directory) if info.rank == 0 else None
    group = join(info, endpoints.rendezvous_file)
    backend = create_backend(options, group)
    weight_cache = WeightCache(backend, cache_options)
    weight_cache.attach(checkpoint, info, model_impl)
    if draft:
        weight_cache.attach(draft, DistributedInfo())  # Every shard loads all of it.
    prefix_folder = open_folder(disk_cache_options, backend)
    if info.master:
        require_same_on_all_nodes(backend, adapters, fingerprints)
    require_usable_draft(draft, backend)
    model: ServedModel | PoolingModel
    servicer: pb_grpc.ShardServicer
    with _explaining_shortage(checkpoint, backend):
        if task == "generate":
            model = load_model(checkpoint, backend, adapters, model_impl, with_mtp)
            proposer, loaded = load_proposer(model, draft), fingerprints.of_loaded()
            disk_cache = create_disk_cache(prefix_folder, model, loaded)
            images = load_images(vision, model)
            servicer = ShardServicer(model, tokenizer_path, loaded, proposer, disk_cache, images)
        else:
            model = load_pooling_model(checkpoint, backend, task)
            servicer = PoolingServicer(model, tokenizer_path, fingerprints.of_loaded())
    seconds = time.monotonic() - started
    logger.info(f"Loaded {checkpoint.config.model_type} in {seconds:.1f} s, {model.load_note}")
    # The model is never freed, and a GC pass over its objects would pause every stream.
    gc.freeze()
    process_limits.require_room(THREAD_STACK_BYTES + MIN_BYTES_TO_SERVE, "serving")
    if limit := process_limits.tightest():
        logger.info(f"The KV cache must fit within a limit: {limit}")
    heartbeat.start()

    server = start_server(servicer, endpoints.socket(info.rank), endpoints.tcp, info.world_size)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    try:
        weight_cache.save()
        status.ready()
        threading.Event().wait()
    except KeyboardInterrupt:
        server.stop(grace=None).wait()
        weight_cache.wait()
        if info.world_size > 1:
            exit_now()
        if "triton" in sys.modules:
            gc.unfreeze()  # Otherwise Triton logs each of its frozen objects as a leak.


def require_same_on_all_nodes(
    backend: Backend, adapters: Sequence[Adapter], fingerprints: Fingerprints
) -> None:
    group, remedy = backend.group, "give every node the same"
    group.require_same("their dtype", backend.dtype, f"{remedy} --dtype")
    names = [adapter.name for adapter in adapters]
    group.require_same("their adapters", names, f"{remedy} --lora-adapters, in one order")
    for part, digest in fingerprints.of_whole_model().items():
        flags = ", --quantize and --rope-* flags" if part == "config" else ""
        group.require_same(f"their {part}", digest, f"{remedy} files{flags}")


@contextmanager
def _explaining_shortage(checkpoint: Checkpoint, backend: Backend) -> Iterator[None]:
    free = backend.free_bytes()
    try:
        yield
    except torch.OutOfMemoryError as error:
        size = checkpoint.stored_bytes // backend.group.size
        raise UserError(
            f"The weights need about {size} bytes and room to work in, but {free} are free on the "
            "GPU; raise --cuda-memory-fraction, free the GPU of other programs, use a checkpoint "
            "with fewer bits or more shards, or set --backend cpu"
        ) from error


def start_server(
    servicer: pb_grpc.ShardServicer,
    socket_path: Path,
    tcp: TcpEndpoint | None = None,
    num_shards: int = 1,
) -> grpc.Server:
    guards: list[grpc.ServerInterceptor] = [RequireSecret(tcp.secret)] if tcp else []
    if num_shards > 1:
        guards.append(ExitOnReconnect())
    try:
        guards.append(StepSocket(socket_path))
    except OSError as error:
        logger.info(f"Cannot listen for steps beside {socket_path}, so they use gRPC: {error}")
    server = grpc.server(ThreadPoolExecutor(_HANDLER_THREADS), None, guards, _SERVER_OPTIONS)
    pb_grpc.add_ShardServicer_to_server(servicer, server)  # type: ignore[no-untyped-call]
    if tcp:
        try:
            server.add_insecure_port(tcp.address)
        except RuntimeError as error:
            raise UserError(
                f"Cannot listen on {tcp.address}; free the port, or choose another --master-port"
            ) from error
    try:
        server.add_insecure_port(f"unix:{socket_path}")
    except RuntimeError as error:
        raise UserError(
            f"Cannot listen on {socket_path}; choose a short path in a directory that exists"
        ) from error
    server.start()
    return server
