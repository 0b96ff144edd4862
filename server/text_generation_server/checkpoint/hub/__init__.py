"""Models and adapters from the Hugging Face Hub, kept in its standard cache."""

import logging

from text_generation_server.checkpoint.hub.mixes import open_model, remote_files
from text_generation_server.checkpoint.hub.ranges import NoRangesError
from text_generation_server.checkpoint.hub.snapshot import Snapshot, open_snapshot

__all__ = ["NoRangesError", "Snapshot", "open_model", "open_snapshot", "remote_files"]

# The library's warnings propagate to our log, so its own handler would print them twice.
logging.getLogger("huggingface_hub").handlers.clear()
