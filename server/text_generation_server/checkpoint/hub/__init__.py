"""Models and adapters from the Hugging Face Hub, kept in its standard cache."""

import logging

from text_generation_server.checkpoint.hub.snapshot import Snapshot, open_snapshot

__all__ = ["Snapshot", "open_snapshot"]

# The library's warnings propagate to our log, so its own handler would print them twice.
logging.getLogger("huggingface_hub").handlers.clear()
