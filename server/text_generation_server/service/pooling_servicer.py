"""The `Shard` service of `proto/shard.proto`, for a model that embeds or reranks."""

# ruff: noqa: N802 (gRPC names the methods after the RPCs)

import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import grpc
import torch
from loguru import logger

from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.pb import shard_pb2_grpc as pb_grpc
from text_generation_server.runner.pooling import PoolingModel, PoolingRunner
from text_generation_server.service.info import describe
from text_generation_server.service.watchdog import Watchdog

_ONE_TOKEN = pb.EncodeRequest(lengths=[1], token_ids=[0], token_types=[0])


class PoolingServicer(pb_grpc.ShardServicer):
    def __init__(
        self, model: PoolingModel, tokenizer_path: Path | None, fingerprints: Mapping[str, str]
    ) -> None:
        self._model = model
        sizes = weight_sizes(model.checkpoint, model.tree)
        self._info = describe(model, sizes, tokenizer_path, fingerprints)
        self._info.pooling.CopyFrom(_describe_pooling(model))
        self._runner: PoolingRunner | None = None
        self._computing = threading.Lock()  # The next batch arrives while one is computed.
        self._watchdog = Watchdog(model.backend.synchronize)
        self._watchdog.start()

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        return self._info

    def Health(self, request: pb.HealthRequest, context: grpc.ServicerContext) -> pb.HealthResponse:
        return pb.HealthResponse()

    def Warmup(self, limits: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupResponse:
        with self._computing:
            self._runner = None
            try:
                runner = PoolingRunner(self._model, limits)
            except (MemoryError, torch.OutOfMemoryError):
                context.abort(
                    grpc.StatusCode.INVALID_ARGUMENT,
                    f"There is no memory for batches of {limits.max_step_tokens} tokens; lower "
                    "--max-input-tokens and --max-batch-prefill-tokens",
                )
            started = time.monotonic()
            runner.encode(_ONE_TOKEN)
            self._watchdog.seconds_per_token = time.monotonic() - started
            self._runner = runner
        return pb.WarmupResponse()

    def Encode(self, request: pb.EncodeRequest, context: grpc.ServicerContext) -> pb.EncodeResponse:
        with self._computing:
            if self._runner is None:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Call Warmup before Encode")
            encode = partial(self._runner.encode, request)
            try:
                vectors = self._watchdog.run(len(request.token_ids), encode)
            except Exception as error:
                logger.exception("A batch failed")
                context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")
        return pb.EncodeResponse(vectors=vectors.astype("<f4", copy=False).tobytes())


def _describe_pooling(model: PoolingModel) -> pb.Pooling:
    settings, reranks = model.settings, model.task == "rerank"
    dimensions = model.width * len(settings.modes)
    how = f"{' and '.join(settings.modes)} pooling{', normalized' * settings.normalizes}"
    embeds = f"/v1/embeddings, with {dimensions} dimensions from {how}"
    return pb.Pooling(
        task=pb.Pooling.RERANK if reranks else pb.Pooling.EMBED,
        dimensions=dimensions,
        normalizes=settings.normalizes,
        lowercases=settings.lowercases,
        prompts=settings.prompts,
        default_prompt=settings.default_prompt,
        description="/v1/rerank" if reranks else embeds,
    )
