"""Runs the models that embed or rerank, on any backend."""

from text_generation_server.runner.pooling.model import PoolingModel, load_pooling_model
from text_generation_server.runner.pooling.runner import PoolingRunner

__all__ = ["PoolingModel", "PoolingRunner", "load_pooling_model"]
