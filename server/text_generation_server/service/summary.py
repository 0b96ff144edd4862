"""What the router tells the operator about the loaded model."""

from text_generation_server.inspection.sizes import weight_sizes
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.runner.model import Model


def summarize(model: Model) -> pb.Summary:
    checkpoint, backend = model.checkpoint, model.backend
    sizes = weight_sizes(checkpoint)
    return pb.Summary(
        architecture=checkpoint.config.model_type,
        format=checkpoint.format_name,
        bits_per_weight=sizes.bits_per_weight,
        weight_bytes=sizes.stored_bytes,
        kernels=backend.description,
        kv_block_bytes=model.caches.block_bytes,
    )
