"""Runs the router's steps: keeps the slots, builds batches and samples."""

from typing import Any

from text_generation_server.backends.device import DeviceBackend
from text_generation_server.pb.shard_pb2 import WarmupRequest
from text_generation_server.runner.base import ModelRunner
from text_generation_server.runner.cpu import CpuModelRunner
from text_generation_server.runner.model import ServedModel
from text_generation_server.runner.proposers import Proposer
from text_generation_server.runner.warm_up import GpuWarmUp

__all__ = ["ModelRunner", "create_runner"]


def create_runner(
    model: ServedModel, limits: WarmupRequest, proposer: Proposer | None = None
) -> ModelRunner[Any]:
    """The runner that the model's backend needs, warmed up and with its caches allocated."""
    model.set_context_length(limits.max_total_tokens or model.default_positions)
    if isinstance(model.backend, DeviceBackend):
        return GpuWarmUp(model, model.backend, limits).run()
    return CpuModelRunner(model, limits, proposer)
