"""Runs the router's steps: keeps the slots, builds batches and samples."""

from text_generation_server.runner.runner import Runner

__all__ = ["Runner"]
