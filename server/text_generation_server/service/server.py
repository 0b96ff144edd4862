"""The gRPC service of `proto/shard.proto`."""

import gc
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import torch
from google.protobuf.message import Message
from loguru import logger

from text_generation_server.backends import BackendOptions, create_backend, process_limits
from text_generation_server.backends.base import Backend
from text_generation_server.backends.device import DeviceBackend
from text_generation_server.checkpoint import Checkpoint, tokenizer
from text_generation_server.checkpoint.fingerprint import Fingerprints
from text_generation_server.checkpoint.lora.adapter import Adapter
from text_generation_server.distributed import DistributedInfo
from text_generation_server.distributed.rendezvous import join
from text_generation_server.models import load_model
from text_generation_server.models.decoder import Decoder
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.runner import Runner
from text_generation_server.runner.base import PendingStep
from text_generation_server.runner.overlap import overlapped
from text_generation_server.runner.queued import QueuedRunner
from text_generation_server.runner.slots import Slots
from text_generation_server.runner.warm_up import warm_up
from text_generation_server.service import heartbeat
from text_generation_server.service.endpoints import Endpoints, TcpEndpoint
from text_generation_server.service.guards import OneRun, RequireSecret, leave
from text_generation_server.service.summary import summarize
from text_generation_server.service.watchdog import Watchdog
from text_generation_server.utils import status
from text_generation_server.utils.errors import UserError

# A stream of steps, the one that replaces it, and health checks beside them.
_HANDLER_THREADS = 4

# Under a ulimit, native code aborts where it cannot start a thread, so room is checked beforehand.
# This is enough for the 16 workers that gRPC may start, with stacks of 8 MB.
_STACK_BYTES = 128 << 20
# The reserve, and a cache of a few blocks.
_LEAST_ROOM_TO_SERVE = process_limits.RESERVE_BYTES + (32 << 20)

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),  # Or two servers could share a port, and split its calls.
    ("grpc.http2.max_ping_strikes", 0),  # Pings are how the router notices a dead link.
]


@process_limits.explained()
def serve(
    checkpoint: Checkpoint,
    *,
    adapters: Sequence[Adapter],
    info: DistributedInfo,
    endpoints: Endpoints,
    options: BackendOptions,
) -> None:
    """Loads the model, then listens until SIGTERM or SIGINT."""
    started = time.monotonic()
    process_limits.share_malloc_arenas()
    process_limits.require_room(_STACK_BYTES, "loading the model")
    fingerprints = Fingerprints(checkpoint, adapters, with_tokenizer=info.rank == 0)
    tokenizer_dir = tokenizer.prepare(checkpoint.directory) if info.rank == 0 else None
    group = join(info, endpoints.meeting_file)
    backend = create_backend(options, group)
    if info.master:
        require_same_on_all_nodes(backend, adapters, fingerprints)
    model = _load(checkpoint, backend, adapters)
    loaded = fingerprints.of_loaded()
    logger.info(
        f"Loaded {checkpoint.config.model_type} in "
        f"{time.monotonic() - started:.1f} s, with Q, K and V fused in "
        f"{sum(block.qkv.fused for block in model.blocks)} of {len(model.blocks)} layers"
    )
    # What is loaded lives for good, and walking it in a collection would pause every stream.
    gc.freeze()
    process_limits.require_room(_STACK_BYTES + _LEAST_ROOM_TO_SERVE, "serving")
    if limit := process_limits.tightest():
        logger.info(f"The KV cache must fit within a limit: {limit}")
    heartbeat.start()

    server = start_server(model, endpoints.socket(info.rank), endpoints.tcp, tokenizer_dir, loaded)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    try:
        status.ready()
        threading.Event().wait()
    except KeyboardInterrupt:
        server.stop(grace=None).wait()
        if info.world_size > 1:
            leave()


def require_same_on_all_nodes(
    backend: Backend, adapters: Sequence[Adapter], fingerprints: Fingerprints
) -> None:
    group, remedy = backend.group, "give every node the same"
    group.require_same("their dtype", backend.dtype, f"{remedy} --dtype")
    names = [adapter.name for adapter in adapters]
    group.require_same("their adapters", names, f"{remedy} --lora-adapters, in one order")
    for part, digest in fingerprints.of_whole_model().items():
        flags = " and --rope-* flags" if part == "config" else ""
        group.require_same(f"their {part}", digest, f"{remedy} files{flags}")


def _load(checkpoint: Checkpoint, backend: Backend, adapters: Sequence[Adapter]) -> Decoder:
    free = backend.free_bytes()
    try:
        return load_model(checkpoint, backend, adapters)
    except torch.OutOfMemoryError as error:
        size = checkpoint.stored_bytes // backend.group.size
        raise UserError(
            f"The weights need about {size} bytes and room to work in, but {free} are free on the "
            "GPU; raise --cuda-memory-fraction, free the GPU of other programs, use a checkpoint "
            "with fewer bits or more shards, or set --backend cpu"
        ) from error


def start_server(
    model: Decoder,
    socket_path: Path,
    tcp: TcpEndpoint | None = None,
    tokenizer_dir: Path | None = None,
    fingerprints: Mapping[str, str] | None = None,
) -> grpc.Server:
    guards: list[grpc.ServerInterceptor] = [RequireSecret(tcp.secret)] if tcp else []
    if model.backend.group.size > 1:
        guards.append(OneRun())
    server = grpc.server(ThreadPoolExecutor(_HANDLER_THREADS), None, guards, _SERVER_OPTIONS)
    server.add_generic_rpc_handlers([ShardService(model, tokenizer_dir, fingerprints).handler()])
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


class ShardService:
    def __init__(
        self, model: Decoder, tokenizer_dir: Path | None, fingerprints: Mapping[str, str] | None
    ) -> None:
        self._model, self._tokenizer_dir, self._fingerprints = model, tokenizer_dir, fingerprints
        self._runner: Runner | QueuedRunner | None = None
        self._newest_slots: Slots | None = None
        # The last step of an abandoned stream may still be running when the next stream begins.
        self._computing = threading.Lock()
        self._watchdog = Watchdog(self._check_device)
        self._watchdog.start()

    def handler(self) -> grpc.GenericRpcHandler:
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Info": unary(self.info, pb.InfoRequest.FromString, _serialize),
            "Warmup": unary(self.warm_up, pb.WarmupRequest.FromString, _serialize),
            "Health": unary(self.health, pb.HealthRequest.FromString, _serialize),
            "Step": stream(self.steps, pb.StepInput.FromString, _serialize),
        }
        name = pb.DESCRIPTOR.services_by_name["Shard"].full_name
        return grpc.method_handlers_generic_handler(name, methods)

    def info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        checkpoint, backend = self._model.checkpoint, self._model.backend
        info = pb.InfoResponse(
            model_dir=str(checkpoint.directory.absolute()),
            tokenizer_dir=str(self._tokenizer_dir or ""),
            model_sha=checkpoint.sha,
            model_pipeline_tag=checkpoint.pipeline_tag,
            device_type=backend.device_type,
            dtype=backend.dtype,
            vocab_size=self._model.vocab_size,
            max_position_embeddings=self._model.max_positions,
            default_positions=self._model.default_positions,
            adapters=[adapter.name for adapter in self._model.adapters],
            block_size=backend.block_size,
            preferred_step_tokens=backend.preferred_step_tokens,
            preferred_step_milliseconds=backend.preferred_step_milliseconds,
            max_steps_in_flight=backend.max_steps_in_flight,
            summary=summarize(self._model),
            fingerprints=self._fingerprints,
        )
        if backend.group.size > 1:
            info.num_shards = backend.group.size
        return info

    def warm_up(self, limits: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupResponse:
        with self._computing:
            self._newest_slots = None
            self._runner = None  # Its cache must not count as memory in use.
            try:
                self._runner = self._create_runner(limits)
            except (UserError, MemoryError) as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except RuntimeError as error:
                self._watchdog.require_working_device(error)
                raise
            started = time.monotonic()
            self._runner.try_one_token()
            self._watchdog.seconds_per_token = time.monotonic() - started
            return pb.WarmupResponse(
                num_blocks=self._runner.num_blocks, max_idle_blocks=self._runner.max_idle_blocks
            )

    @process_limits.explained()
    def _create_runner(self, limits: pb.WarmupRequest) -> Runner | QueuedRunner:
        self._model.set_context_length(limits.max_total_tokens or self._model.default_positions)
        if isinstance(backend := self._model.backend, DeviceBackend):
            return warm_up(self._model, backend, limits)
        process_limits.require_room(_LEAST_ROOM_TO_SERVE, "the KV cache")
        runner = Runner(self._model, limits)
        process_limits.require_room(_STACK_BYTES // 2, "requests")
        return runner

    def health(self, request: pb.HealthRequest, context: grpc.ServicerContext) -> pb.HealthResponse:
        return pb.HealthResponse()

    def steps(
        self, inputs: Iterator[pb.StepInput], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResponse]:
        runner, slots = self._runner, Slots()
        if runner is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Call Warmup before Step")
        self._newest_slots = slots
        requests = (_require(message, "step").step for message in inputs)
        launch = partial(self._launch, runner, slots, inputs)
        try:
            if isinstance(runner, QueuedRunner):
                yield from overlapped(requests, launch)
            else:
                yield from (launch(request)() for request in requests)
        except grpc.RpcError:
            raise  # The router has hung up.
        except Exception as error:
            logger.exception("A step failed")
            if self._model.backend.group.size > 1:  # The others may be waiting within this step.
                leave(f"{type(error).__name__}: {error}")
            context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")

    def _launch(
        self,
        runner: Runner | QueuedRunner,
        slots: Slots,
        inputs: Iterator[pb.StepInput],
        request: pb.StepRequest,
    ) -> PendingStep:
        def receive() -> pb.StepInput:
            self._computing.release()  # Masks that never come must not keep a new stream out.
            try:
                return next(inputs, pb.StepInput())
            finally:
                self._computing.acquire()

        def read_masks() -> pb.Masks:
            message = self._watchdog.excuse(receive)
            self._require_newest(slots)
            return _require(message, "masks").masks

        tokens = sum(request.lengths) + len(request.draft_tokens)
        with self._computing:
            self._require_newest(slots)
            pending = self._watchdog.run(tokens, partial(runner.launch, slots, request, read_masks))
        return partial(self._watchdog.run, tokens, pending)

    def _check_device(self) -> None:
        if isinstance(backend := self._model.backend, DeviceBackend):
            backend.device.synchronize()

    def _require_newest(self, slots: Slots) -> None:
        """A late step would overwrite blocks and tokens that a newer stream now owns."""
        if slots is not self._newest_slots:
            raise RuntimeError("a newer stream of steps has replaced this one")


def _require(message: pb.StepInput, kind: str) -> pb.StepInput:
    if (found := message.WhichOneof("kind")) != kind:
        raise ValueError(f"expected {kind} from the router, but got {found or 'nothing'}")
    return message


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()
