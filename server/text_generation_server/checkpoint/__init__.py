"""Finding a model's files, and reading them into matrices whatever their format."""

from typing import TYPE_CHECKING

from text_generation_server.checkpoint.config import Config

if TYPE_CHECKING:
    from text_generation_server.checkpoint.weights import Checkpoint
else:

    def __getattr__(name):
        # Only `Checkpoint` needs torch, which takes longer to import than a cached download.
        if name == "Checkpoint":
            from text_generation_server.checkpoint.weights import Checkpoint

            return Checkpoint
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["Checkpoint", "Config"]
