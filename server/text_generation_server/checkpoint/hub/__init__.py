"""Models and adapters from the Hugging Face Hub, kept in its standard cache."""

import logging

from text_generation_server.checkpoint.hub.snapshot import Snapshot, open_snapshot

__all__ = ["Snapshot", "open_snapshot"]

# The library prints its warnings besides passing them on to our log.
logging.getLogger("huggingface_hub").handlers.clear()
