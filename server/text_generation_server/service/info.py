"""The part of `InfoResponse` that is the same whatever a model is served for."""

from collections.abc import Mapping
from pathlib import Path

from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.runner.model import ServedModel
from text_generation_server.runner.pooling import PoolingModel


def describe(
    model: ServedModel | PoolingModel,
    sizes: tuple[float, int],
    tokenizer_path: Path | None,
    fingerprints: Mapping[str, str] | None,
) -> pb.InfoResponse:
    """`sizes` has the bits per weight, and the bytes of all weights."""
    checkpoint, backend = model.checkpoint, model.backend
    return pb.InfoResponse(
        tokenizer_path=str(tokenizer_path or ""),
        model_sha=checkpoint.sha,
        model_pipeline_tag=checkpoint.pipeline_tag,
        device_type=backend.device_type,
        dtype=backend.dtype,
        vocab_size=model.vocab_size,
        max_position_embeddings=model.max_positions,
        default_positions=model.default_positions,
        block_size=backend.block_size,
        preferred_step_tokens=backend.preferred_step_tokens,
        preferred_step_milliseconds=backend.preferred_step_milliseconds,
        max_steps_in_flight=backend.max_steps_in_flight,
        summary=pb.Summary(
            architecture=model.architecture,
            format=checkpoint.format_name,
            bits_per_weight=sizes[0],
            weight_bytes=sizes[1],
            kernels=backend.description,
            kv_block_bytes=model.caches.block_bytes,
        ),
        fingerprints=fingerprints,
    )
