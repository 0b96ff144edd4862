"""The `Shard` service of `proto/shard.proto`, for a model that generates."""

# ruff: noqa: N802 (gRPC names the methods after the RPCs)

import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from loguru import logger

from text_generation_server.backends import process_limits
from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.pb import shard_pb2_grpc as pb_grpc
from text_generation_server.runner import ModelRunner, create_runner
from text_generation_server.runner.base import PendingStep
from text_generation_server.runner.cache_budget import CacheBudget
from text_generation_server.runner.model import Model, ServedModel
from text_generation_server.runner.proposers import Proposer
from text_generation_server.runner.slots import Slots
from text_generation_server.service.compute_lock import ComputeLock
from text_generation_server.service.disk_cache import DiskCache, StreamReplacedError
from text_generation_server.service.guards import exit_now
from text_generation_server.service.images import Images
from text_generation_server.service.info import describe
from text_generation_server.service.watchdog import Watchdog
from text_generation_server.utils.errors import UserError

# Under a ulimit, native code aborts if it cannot start a thread, so room is checked beforehand.
# This is enough for the 16 workers that gRPC may start, with stacks of 8 MB.
THREAD_STACK_BYTES = 128 << 20
# Serving needs at least the reserve and a KV cache of a few blocks.
MIN_BYTES_TO_SERVE = process_limits.RESERVE_BYTES + (32 << 20)


class ShardServicer(pb_grpc.ShardServicer):
    def __init__(
        self,
        model: ServedModel,
        tokenizer_path: Path | None,
        fingerprints: Mapping[str, str] | None,
        proposer: Proposer | None = None,
        disk_cache: DiskCache | None = None,
        images: Images | str = "the model has no vision tower",
    ) -> None:
        """`images` may be the reason why the model takes none."""
        self._images = images
        self._disk_cache = disk_cache
        self._model, self._tokenizer_path, self._fingerprints = model, tokenizer_path, fingerprints
        self._proposer = proposer
        self._runner: ModelRunner[Any] | None = None
        self._newest_slots: Slots | None = None
        # The last step of an abandoned stream may still be running when the next stream begins.
        self._computing = ComputeLock()
        self._watchdog = Watchdog(model.backend.synchronize)
        self._watchdog.start()

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        model, backend = self._model, self._model.backend
        sizes = model.weight_sizes or weight_sizes(model.checkpoint)
        info = describe(model, sizes, self._tokenizer_path, self._fingerprints)
        info.adapters.extend(adapter.name for adapter in model.adapters)
        info.has_disk_cache = self._disk_cache is not None
        if isinstance(model, Model):
            info.prompt_embedding_size = model.prompt_embedding_size
        if isinstance(self._images, str):
            info.no_vision_reason = self._images
        else:
            info.vision.CopyFrom(self._images.info)
            info.fingerprints["vision tower"] = self._images.fingerprint
        if backend.group.size > 1:
            info.num_shards = backend.group.size
        if proposer := self._proposer:
            info.proposer.description = proposer.description
            info.proposer.max_positions = proposer.max_positions
            info.proposer.relative_cost = proposer.relative_cost
            info.proposer.catches_up = proposer.catches_up
            info.summary.kv_block_bytes += proposer.block_bytes
        return info

    def Warmup(self, limits: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupResponse:
        with self._computing:
            self._newest_slots = None
            if self._disk_cache:
                self._disk_cache.detach()
            self._runner = None  # Free the old KV cache before free memory is measured.
            try:
                self._runner = self._create_runner(limits)
            except (UserError, MemoryError) as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except RuntimeError as error:
                self._watchdog.require_working_device(error)
                raise
            if self._disk_cache:
                self._disk_cache.attach(self._runner, limits)
            started = time.monotonic()
            self._runner.dummy_run_one_token()
            self._watchdog.seconds_per_token = time.monotonic() - started
            budget = CacheBudget(self._model.caches, limits, self._proposer)
            return budget.describe(self._runner.sizes, self._runner.idle_bytes)

    @process_limits.explained()
    def _create_runner(self, limits: pb.WarmupRequest) -> ModelRunner[Any]:
        process_limits.require_room(MIN_BYTES_TO_SERVE, "the KV cache")
        runner = create_runner(self._model, limits, self._proposer)
        process_limits.require_room(THREAD_STACK_BYTES // 2, "requests")
        return runner

    def Health(self, request: pb.HealthRequest, context: grpc.ServicerContext) -> pb.HealthResponse:
        return pb.HealthResponse()

    def Step(
        self, inputs: Iterator[pb.StepInput], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResponse]:
        runner, slots = self._runner, Slots()
        if runner is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Call Warmup before Step")
        self._newest_slots = slots
        requests = (_require(message, "step").step for message in inputs)
        launch = partial(self._launch, runner, slots, inputs)
        try:
            yield from runner.stream(requests, launch)
        except grpc.RpcError:
            raise  # The router has hung up.
        except Exception as error:
            logger.exception("A step failed")
            # The other shards may be blocked in a collective of this step.
            if self._model.backend.group.size > 1:
                exit_now(f"{type(error).__name__}: {error}")
            context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")

    def Transfer(
        self, request: pb.TransferRequest, context: grpc.ServicerContext
    ) -> pb.TransferResponse:
        if self._disk_cache is None:
            return pb.TransferResponse()  # This shard's disk was full or read-only at its start.
        try:
            return self._disk_cache.transfer(request)
        except StreamReplacedError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def DescribeImage(
        self, request: pb.ImageRequest, context: grpc.ServicerContext
    ) -> pb.ImageLayout:
        if isinstance(self._images, str):
            return pb.ImageLayout(refusal=self._images)
        return self._images.describe(request)

    def EncodeImage(
        self, request: pb.ImageRequest, context: grpc.ServicerContext
    ) -> pb.ImageEmbeddings:
        if isinstance(self._images, str):
            return pb.ImageEmbeddings(failure=self._images)
        return self._images.encode(request, self._computing, context.is_active)

    def _launch(
        self,
        runner: ModelRunner[Any],
        slots: Slots,
        inputs: Iterator[pb.StepInput],
        request: pb.StepRequest,
    ) -> PendingStep:
        def receive() -> pb.StepInput:
            # The masks may never come, and holding the lock would then block every new stream.
            self._computing.release()
            try:
                return next(inputs, pb.StepInput())
            finally:
                self._computing.acquire()

        def read_masks() -> pb.Masks:
            message = self._watchdog.unwatched(receive)
            self._require_newest(slots)
            return _require(message, "masks").masks

        tokens = sum(request.lengths) + len(request.draft_tokens)
        tokens += sum(each.length + len(each.min_chance_to_draft) for each in request.proposals)
        with self._computing:
            self._require_newest(slots)
            if self._disk_cache and request.stream_id:
                self._watchdog.run(0, partial(self._disk_cache.begin_stream, request.stream_id))
            pending = self._watchdog.run(tokens, partial(runner.launch, slots, request, read_masks))
        return partial(self._watchdog.run, tokens, pending)

    def _require_newest(self, slots: Slots) -> None:
        """Refuses a replaced stream's step, which would overwrite the new stream's KV blocks."""
        if slots is not self._newest_slots:
            raise RuntimeError("a newer stream of steps has replaced this one")


def _require(message: pb.StepInput, kind: str) -> pb.StepInput:
    if (found := message.WhichOneof("kind")) != kind:
        raise ValueError(f"expected {kind} from the router, but got {found or 'nothing'}")
    return message
